"""Copies a worker's log to the agent's output as it grows, in place of torch's own tail."""

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from ... import log

_READ_SIZE = 65536
_output_lock = threading.Lock()  # Every rank has a thread, and a text stream is not thread-safe.


def follow(path: str, finished: threading.Event, interval: float) -> Iterator[str]:
    """The file's text as it grows. A line without its end is held for one interval, in case that comes."""
    while not (os.path.exists(path) or finished.wait(interval)):
        pass
    with log.suppress(FileNotFoundError), open(path, errors="replace") as file:
        held = ""
        while True:
            is_last = finished.is_set()  # This comes before the read, as a worker writes until it exits.
            text = file.read(_READ_SIZE)
            has_more = len(text) == _READ_SIZE
            lines, newline, rest = (held + text).rpartition("\n")
            held = rest if newline or has_more or not held else ""
            if ready := lines + newline + ("" if held else rest):
                yield ready
            if is_last and not text:
                return
            if not has_more:
                finished.wait(interval)


def copy(texts: Iterable[str], stream: TextIO, header: str, keep: Callable[[str], bool] | None) -> None:
    """Writes the lines that `keep` accepts, each behind the header."""
    for text in texts:
        if lines := list(filter(keep, io.StringIO(text))):
            with _output_lock:
                stream.write(header + header.join(lines))
                stream.flush()  # Otherwise SIGKILL would take the buffer with it.
