"""Bounded waits. Nothing on the way out may wait for ever."""

import threading
import time
from collections.abc import Callable


def until(condition: Callable[[], object], deadline: float, period: float = 0.005) -> bool:
    """Polls, because a signal handler cannot safely notify a lock's waiters."""
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(period)
    return True


def within(seconds: float, *steps: Callable[[], object]) -> None:
    """Runs the steps side by side, and leaves behind any that is stuck."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=step, daemon=True) for step in steps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def forever() -> None:
    """Parks a thread of a launcher's while ours ends the process."""
    while True:
        time.sleep(1)
