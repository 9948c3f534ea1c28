"""Our lines in the trainer's log."""

import contextlib
import fcntl
import os
import stat
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator

from . import log, waiting
from .protocol import codec, records

STREAMS: tuple[int, ...] = (1, 2)  # A line goes to the first that takes it.
_PATIENCE = 0.2  # A full pipe must not hold up the drain.


def say(text: str, *more: str) -> None:
    """`more` are further lines, which get no tag."""
    text = "\n".join(map(codec.printable, [text, *more]))
    waiting.within(_PATIENCE, _flush)
    waiting.within(_PATIENCE, lambda: _write(text, list(STREAMS)))


def say_last(text: str, patience: float) -> None:
    """Writes a line and closes the output, so that no other thread can write after it."""
    waiting.within(patience, _flush)
    streams = []
    with log.suppress(OSError):
        for descriptor in (1, 2):
            streams.append(os.dup(descriptor))
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    _wait_until_read(streams)  # Otherwise the log could show our line before earlier ones of stderr.
    waiting.within(patience, lambda: _write(text, streams))
    _wait_until_read(streams)  # A `tee` dies with the container, whether or not it has read the line.


def own_error(doing: str, error: Exception) -> None:
    log.ignored()
    say(f"warning: an error in hyperpod-graceful while {doing} ({error!r}); going on")


@contextlib.contextmanager
def surviving(doing: str) -> Iterator[None]:
    """An error of ours costs one line, and never the thread that it happens on."""
    try:
        yield
    except Exception as error:
        own_error(doing, error)


def start_thread(doing: str, work: Callable[[], object]) -> None:
    threading.Thread(target=surviving(doing)(work), name=f"hyperpod-graceful: {doing}", daemon=True).start()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with log.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _write(text: str, descriptors: list[int]) -> None:
    """To standard output, which is what `| tee` reads, or else to standard error."""
    for descriptor in descriptors:
        with log.suppress(OSError):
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
