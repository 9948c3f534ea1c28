"""Reaps this process's children as they exit, including the orphans that it adopts."""

import contextlib
import os
import threading
from collections.abc import Callable

_PR_SET_CHILD_SUBREAPER = 36


class Reaper:
    """`on_exit` gets each pid under the lock, and returns True if it reaps that child itself.

    So a worker is reaped only through the object that started it, and its exit code is never lost.
    """

    def __init__(self, lock: "threading.RLock", on_exit: Callable[[int], bool]) -> None:
        self._lock, self._on_exit = lock, on_exit
        self._spawned = threading.Event()

    def start(self) -> None:
        # This keeps what a worker leaves behind among our descendants, also when we are not PID 1.
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        threading.Thread(target=self._reap, name="hyperpod-graceful-reaper", daemon=True).start()

    def wake(self) -> None:
        """Says that there are new children."""
        self._spawned.set()

    def _reap(self) -> None:
        # Waking at each exit, rather than at the next poll, tells which worker failed first.
        while True:
            self._spawned.clear()
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                self._spawned.wait(1)  # PID 1 can get orphans from elsewhere, too.
                continue
            with self._lock, contextlib.suppress(ChildProcessError):
                if ended and not self._on_exit(ended.si_pid):
                    os.waitpid(ended.si_pid, os.WNOHANG)
