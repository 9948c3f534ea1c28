"""Our lines in the trainer's log."""

import contextlib
import fcntl
import os
import stat
import sys
import termios
import time

from . import waiting
from .protocol import codec, records

_PATIENCE = 0.2  # A full pipe must not hold up the drain.


def say(text: str, *more: str) -> None:
    """`more` are further lines, which get no tag."""
    text = "\n".join(map(codec.printable, [text, *more]))
    waiting.within(_PATIENCE, _flush)
    waiting.within(_PATIENCE, lambda: _write(text, [1, 2]))


def say_last(text: str, patience: float, until_read: bool) -> None:
    """Writes a line and closes the output, so that no thread of the host can write after it."""
    waiting.within(patience, _flush)
    streams = []
    with contextlib.suppress(OSError):
        for descriptor in (1, 2):
            streams.append(os.dup(descriptor))
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    _wait_until_read(streams)  # Otherwise the log could show our line before earlier ones of stderr.
    waiting.within(patience, lambda: _write(text, streams))
    if until_read:
        _wait_until_read(streams)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _write(text: str, descriptors: list[int]) -> None:
    """To standard output, which is what `| tee` reads, or else to standard error."""
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            os.write(descriptor, f"{records.TAG} {text}\n".encode(errors="replace"))
            return


def _wait_until_read(descriptors: list[int]) -> None:
    waiting.until(lambda: not any(map(_unread, descriptors)), time.monotonic() + _PATIENCE, 0.001)


def _unread(descriptor: int) -> bool:
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        return is_pipe and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
