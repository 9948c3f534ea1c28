"""Keeps a new start of a run away from the checkpoint that an earlier pod of it is still saving.

Rank 0 holds a lock on a file while it saves, and from the start of a drain until its exit.
"""

import fcntl
import functools
import glob
import os
import threading
import time
from pathlib import Path

from ... import log
from .identity import digest
from .markers import open_without_waiting
from .search import Found, neighbours

# Not every volume shares its locks between machines, so there a save counts as alive while its files grow.
_QUIET_SECONDS = 30.0


class SaveLock:
    def __init__(self, output: Path, run: str) -> None:
        self._path = output / f"{_prefix(run)}{os.urandom(4).hex()}"
        self._descriptor: int | None = None
        self._lock = threading.Lock()  # A drain takes the lock on the connection's thread.

    def take(self) -> None:
        with self._lock, log.suppress(OSError):
            if self._descriptor is None:
                exists = self._path.exists()  # A volume that refused to delete it also refuses to write it.
                self._descriptor = os.open(self._path, os.O_RDONLY if exists else os.O_WRONLY | os.O_CREAT)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def release(self) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is None:
                return
            with log.suppress(OSError):  # Closing is not enough, since a forked child may share the file.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            with log.suppress(OSError):
                os.close(descriptor)
                self._path.unlink()


def files(output: Path, run: str) -> list[Path]:
    """The run's lock files, also in the output folders that earlier starts may have had."""
    patterns = (os.path.join(glob.escape(str(each)), f"{_prefix(run)}*") for each in neighbours(output))
    return [Path(name) for pattern in patterns for name in glob.glob(pattern)]


def is_held(path: Path) -> bool:
    """Whether a live process holds the lock. The file of one that has died is deleted."""
    try:
        with open(path, "rb", opener=open_without_waiting) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        path.unlink()
    except BlockingIOError:
        return True
    except OSError:
        log.ignored()
    return False


def is_growing(found: Found) -> bool:
    """Whether another machine has written to this half-written checkpoint just now."""
    if found.marker.whole or found.marker.host == this_host():
        return False
    try:
        latest = max(path.stat().st_mtime for path in [found.folder, *found.folder.rglob("*")])
    except OSError:  # A file went away as we looked, so somebody is at work there.
        log.ignored()
        return found.folder.exists()
    return abs(time.time() - latest) < _QUIET_SECONDS


@functools.cache
def this_host() -> str:
    with log.suppress(OSError):
        return digest(Path("/proc/sys/kernel/random/boot_id").read_text())
    return digest(os.uname().nodename)


def _prefix(run: str) -> str:
    # Transformers pushes the output folder to its hub, but for names that start with an underscore.
    return f"_hyperpod-graceful-{digest(run)}-saving-"
