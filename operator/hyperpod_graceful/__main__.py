import sys

from hyperpod_graceful.cli import main

sys.exit(main())
