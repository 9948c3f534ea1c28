"""Waiting for a condition, with a bound."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def until(
    condition: Callable[[], T | None],
    what: str | Callable[[], str],
    seconds: float = 60,
    period: float = 0.02,
) -> T:
    """The condition's first true value. `what` may be a function, for a message that is costly to make."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds}s for {what() if callable(what) else what}"
        time.sleep(period)
    return value
