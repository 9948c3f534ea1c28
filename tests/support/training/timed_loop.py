"""A loop with no framework that says when it did what. Usage: timed_loop.py train|calls"""

import itertools
import os
import sys
import time
import timeit
from pathlib import Path

from hyperpod_graceful_rank import latest, saved, should_save

STEP_SECONDS, SAVE_SECONDS = 0.02, 0.15
IS_FIRST = os.environ.get("RANK", "0") == "0"


def say(text):
    if IS_FIRST:
        os.write(1, f"{text}\n".encode())


def train():
    last_step, _ = latest("out") or (0, None)
    for step in itertools.count(last_step + 1):
        time.sleep(STEP_SECONDS)
        say(f"step {step} at {time.monotonic()}")
        if should_save():
            began, path = time.monotonic(), Path(f"out/step-{step}")
            if IS_FIRST:
                path.write_bytes(bytes(2**20))
                time.sleep(SAVE_SECONDS)  # as on a slow volume
            saved(step, path)
            say(f"save from {began} to {time.monotonic()}")


def time_calls(calls=100_000):
    """The other rank calls only once, so a collective would never end."""
    should_save()
    if not IS_FIRST:
        time.sleep(600)
    say(f"calls {' '.join(str(each / calls) for each in timeit.repeat(should_save, number=calls))}")


{"train": train, "calls": time_calls}[sys.argv[1]]()
