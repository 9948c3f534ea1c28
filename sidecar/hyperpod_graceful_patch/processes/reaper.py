"""Reports the workers' exits to the history, and reaps orphans."""

import contextlib
import os
import threading
from collections.abc import Callable

from ..core.history import History, Worker

Poll = Callable[[], int | None]

_PR_SET_CHILD_SUBREAPER = 36


class WorkerReaper:
    """A worker is reaped only through the object that started it, so its exit code is never lost."""

    def __init__(self, history: History, lock: "threading.RLock") -> None:
        self._history = history
        self._lock = lock
        self._polls: dict[Worker, Poll] = {}
        self._spawned = threading.Event()
        self._reaper = threading.Thread(target=self._reap, name="hyperpod-graceful-reaper", daemon=True)

    def add(self, stage: str, last_stage: bool, polls: dict[Worker, Poll]) -> None:
        """The caller has held the lock since before the workers were started."""
        self._polls.update(polls)
        self._history.spawned(stage, last_stage, list(polls))
        if self._reaper.ident is None:
            _adopt_orphans()
            self._reaper.start()
        self._spawned.set()

    def collect(self, first: int | None = None) -> None:
        with self._lock:
            for worker in sorted(self._polls, key=lambda worker: worker.pid != first):
                if (code := self._polls[worker]()) is not None:
                    del self._polls[worker]
                    self._history.exited(worker, code)

    def _reap(self) -> None:
        # Waking at each exit, rather than at the agent's next poll, tells which worker failed first.
        while True:
            self._spawned.clear()
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                self._spawned.wait(1)  # as PID 1, orphans can come from elsewhere too
                continue
            pid = ended.si_pid if ended else 0
            with self._lock:
                if any(worker.pid == pid for worker in self._polls):
                    self.collect(first=pid)
                elif pid:
                    with contextlib.suppress(ChildProcessError):
                        os.waitpid(pid, os.WNOHANG)


def _adopt_orphans() -> None:
    """Keeps what a worker leaves behind among our descendants, also when the agent is not PID 1."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
