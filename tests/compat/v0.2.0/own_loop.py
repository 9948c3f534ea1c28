"""A loop written against this release's `should_stop`. Its ranks run at different speeds and never meet."""

import itertools
import os
import sys
import time

from hyperpod_graceful_rank import should_stop

for step in itertools.count(1):
    time.sleep(0.02 + 0.01 * int(os.environ["RANK"]))
    if should_stop():
        os.write(1, f"stopped at step {step}, and it still says {should_stop()}\n".encode())
        sys.exit(143)
    if step == 3:
        os.write(1, b"under way\n")
