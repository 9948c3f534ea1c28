"""The file beside a job's log in which each start, save, verdict and ending gets a line."""

import os
import queue
import threading
import typing
from collections.abc import Iterator, Mapping

from ... import console, log
from ...protocol import codec
from ...protocol.journal import Entry
from .history import History

PREFIX, SUFFIX = "hyperpod-graceful-", ".jsonl"
_FLUSH_SECONDS = 5.0


def file_name(job: str) -> str:
    return f"{PREFIX}{job}{SUFFIX}"


def index(environ: Mapping[str, str]) -> str:
    """The folder with a link to each of the user's journals, by which `status` finds them."""
    state = environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "hyperpod-graceful")


def entries(path: str) -> Iterator[Entry]:
    """Raises OSError. A line that a dying node has left unfinished is passed by."""
    with open(path, "rb") as file:
        for line in file:
            with log.suppress(ValueError):
                if entry := codec.decode_line(line, *typing.get_args(Entry)):
                    yield entry


class Journal:
    """It writes on a thread of its own, so that a file system which hangs holds up no drain."""

    def __init__(self, path: str | None) -> None:
        self.path = path
        self._queue: queue.SimpleQueue[Entry | threading.Event] = queue.SimpleQueue()
        self._has_warned = False
        console.start_thread("writing the journal", self._write_all)

    def add(self, entry: Entry) -> None:
        self._queue.put(entry)

    def flush(self) -> None:
        self._queue.put(done := threading.Event())
        done.wait(_FLUSH_SECONDS)

    def history(self) -> History:
        with log.suppress(OSError):
            return History.of(entries(self.path or os.devnull))
        return History()

    def link_from(self, folder: str) -> None:
        if self.path:
            link = os.path.join(folder, os.path.basename(self.path))
            with log.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                if os.path.islink(link):
                    os.unlink(link)
                os.symlink(self.path, link)

    def _write_all(self) -> None:
        while True:
            entry = self._queue.get()
            if isinstance(entry, threading.Event):
                entry.set()
            elif self.path:
                self._write(self.path, codec.encode_line(entry))

    def _write(self, path: str, line: bytes) -> None:
        try:
            with open(path, "a+b") as file:
                is_torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
                file.write(b"\n" + line if is_torn else line)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                console.say(f"warning: cannot write {path} ({error.strerror}), so `status` will miss this")
