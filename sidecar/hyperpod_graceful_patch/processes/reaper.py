"""Reaps this process's children as they exit, including the orphans that it adopts."""

import os
import threading
import time
from collections.abc import Callable

from .. import console, log

_PR_SET_CHILD_SUBREAPER = 36
_PERIOD = 0.05


class Reaper:
    """`on_exit` gets each pid under the lock, and returns True if it reaps that child itself."""

    def __init__(self, lock: "threading.RLock", on_exit: Callable[[int], bool]) -> None:
        self._lock, self._on_exit = lock, on_exit

    def start(self) -> None:
        # This keeps what a worker leaves behind among our descendants, also when we are not PID 1.
        with log.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        console.start_thread("reaping", self._reap)

    def _reap(self) -> None:
        while True:
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                time.sleep(_PERIOD)  # The command is about to start again, or PID 1 may get orphans.
                continue
            with self._lock, console.surviving("reaping"), log.suppress(ChildProcessError):
                if ended and not self._on_exit(ended.si_pid):
                    os.waitpid(ended.si_pid, os.WNOHANG)
