"""Waiting for a condition, with a bound."""

import time


def until(condition, what, seconds=60, period=0.02):
    """The condition's first true value. `what` may be a function, for a message that is costly to make."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s for {what() if callable(what) else what}"
        time.sleep(period)
    return value
