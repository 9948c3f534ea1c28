"""Tells a reading of the clock from other numbers, so that the time between two starts counts for nothing."""

import struct
import time
from typing import Any

_AHEAD = 30 * 86400.0  # A deadline lies in the future.
_CLOCKS = (time.time, time.monotonic)
_BEGAN = [read() for read in _CLOCKS]


def encode(value: Any) -> tuple[str, float, int, float] | None:
    """The reading, its clock and its age. None if this process cannot have read the value from a clock."""
    if type(value) is not float or not _BEGAN[1] <= value < 2**40:
        return None
    # The monotonic clock can read as little as a loss. But it has exactly nine decimals, unlike a number
    # that was typed or computed.
    is_uptime = (
        round(value, 9) == value != round(value, 5)
        and struct.unpack("f", struct.pack("f", value))[0] != value
    )
    for clock, read in enumerate(_CLOCKS):
        if _BEGAN[clock] <= value <= read() + _AHEAD and (is_uptime or read is time.time):
            return ("clock", value, clock, read() - value)
    return None


def decode(stored: tuple[str, float, int, float], present: Any) -> Any:
    """Gives the reading with the age that it had at the save, unless this start has taken its own."""
    _, value, clock, age = stored
    if encode(present):
        return present
    # Where the attribute starts as a number, a very large sum might be taken for uptime.
    return value if clock and present is not None else _CLOCKS[clock]() - age
