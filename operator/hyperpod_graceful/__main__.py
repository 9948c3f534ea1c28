import sys

from hyperpod_graceful.cli.main import main

sys.exit(main())
