"""Tells the parent of the exception that ends a rank."""

import os
import time
import traceback
from types import TracebackType

from .. import log
from ..protocol import codec, rank_link
from . import announce

_MOST_LINES = 20
_LONGEST_LINE = 300

_reported: list[BaseException] = []


def report(error: BaseException | None, frames: TracebackType | None) -> None:
    # A C library that prints an error and carries on leaves it in sys.last_value too.
    ends_the_script = frames and frames.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    if error is None or not ends_the_script or any(error is each for each in _reported):
        return
    _reported.append(error)
    now = time.monotonic()
    with log.suppress(Exception):  # The exception's own __str__ can raise.
        lines = "".join(traceback.format_exception(type(error), error, frames)).splitlines()
        last = tuple(line[:_LONGEST_LINE] for line in lines[-_MOST_LINES:])
        rank = os.environ.get("RANK", "")
        name = type(error).__name__
        tell_parent(
            rank_link.Raised(int(rank) if rank.isdecimal() else None, name, headline(error), last, now)
        )


def headline(error: BaseException) -> str:
    """The type and the message, on one line."""
    text = str(error)
    lines = [line.strip() for line in text.splitlines() if line.strip("=- ")]
    # A DataLoader and mp.spawn put their child's traceback in the message, and its last line is the cause.
    if "Traceback (most recent call last)" in text:
        return lines[-1][:_LONGEST_LINE]
    return ": ".join(filter(None, [type(error).__name__, " ".join(lines)]))[:_LONGEST_LINE]


def tell_parent(message: object) -> None:
    """Waits until the parent has read it, so that the message is known before this process's exit is."""
    announce.deliver(codec.encode_line(message))
