"""Our lines in the trainer's log."""

import contextlib
import fcntl
import os
import stat
import sys
import termios
import time

from . import protocol, waiting


def say(text: str, patience: float = 0.2) -> None:
    """To standard output, which is what `| tee` reads. A full pipe must not hold up the drain."""
    waiting.within(patience, lambda: _write(f"{protocol.TAG} {text}\n".encode(errors="replace")))


def settle(seconds: float) -> None:
    """Waits until what was written has been read, so that two streams end up in one order."""
    waiting.within(seconds, _flush)
    waiting.until(lambda: not _unread(1) and not _unread(2), time.monotonic() + seconds, 0.001)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _write(line: bytes) -> None:
    _flush()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            os.write(descriptor, line)
            return


def _unread(descriptor: int) -> bool:
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        return is_pipe and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
