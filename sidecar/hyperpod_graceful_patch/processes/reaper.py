"""Reports the workers' exits to the history, and reaps orphans."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from ..core.history import PRE_TRAIN, History, Worker
from . import logs, proc
from .proc import Process

Poll = Callable[[], int | None]

_PR_SET_CHILD_SUBREAPER = 36


class WorkerReaper:
    """A worker is reaped only through the object that started it, so its exit code is never lost."""

    def __init__(self, history: History, lock: "threading.RLock", on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit
        self._agents_own: set[Process] = set()
        self._older: set[Process] = set()
        self._spared: set[int] = set()
        self._oom_kills = 0
        self._history = history
        self._lock = lock
        self._polls: dict[Worker, Poll] = {}
        self._spawned = threading.Event()
        self._reaper = threading.Thread(target=self._reap, name="hyperpod-graceful-reaper", daemon=True)

    def before_spawn(self) -> None:
        self._oom_kills = proc.oom_kills()
        if self._reaper.ident is None:
            _adopt_orphans()
            self._older = set(proc.everything())

    def add(self, stage: str, last_stage: bool, polls: dict[Worker, Poll]) -> None:
        """The caller has held the lock since before the workers were started."""
        self._polls.update(polls)
        self._history.spawned(stage, last_stage, list(polls))
        if self._reaper.ident is None:
            # The agent has other children, such as the `tee` of `exec > >(tee log)`.
            pids, session = [worker.pid for worker in polls], os.getsid(0)
            children = [each for each in proc.everything() if each.parent == os.getpid()]
            self._agents_own = {
                each
                for each in children
                if each.pid not in pids and (each.session == session or each in self._older)
            }
            self._reaper.start()
        self._spawned.set()

    def collect(self, first: int | None = None) -> None:
        with self.reporting():
            for worker in sorted(self._polls, key=lambda worker: worker.pid != first):
                if (code := self._polls[worker]()) is not None:
                    del self._polls[worker]
                    self._history.exited(worker, code)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Holds the lock, and afterwards looks into each worker that has failed meanwhile."""
        with self._lock:
            workers = self._history.current.workers
            before = [worker.result for worker in workers]
            yield
            changed = [worker for worker, old in zip(workers, before, strict=True) if worker.result != old]
            for worker in changed:
                if worker.failed:
                    worker.oom_killed = proc.oom_kills() > self._oom_kills
                    worker.last_lines = logs.last_lines(worker.logs)
            if changed:
                self._on_exit()

    def offspring(self) -> list[Process]:
        """The workers and whatever they started, in any session and with any environment."""
        if self._reaper.ident is None:
            return []
        table = [process for process in proc.everything() if process not in self._agents_own]
        return proc.descendants([os.getpid()], table)

    def spare(self, worker: Worker) -> bool:
        """Whether to keep the agent from killing what a worker that succeeded has left, such as an upload."""
        attempt = self._history.current
        succeeded = all(each.code == 0 for each in attempt.workers) and attempt.stage != PRE_TRAIN
        if succeeded and not attempt.halted:
            self._spared.add(worker.pid)
        return succeeded and not attempt.halted

    def kill_spared(self) -> None:
        """Before another attempt, which needs the GPUs."""
        sessions, self._spared = self._spared, set()
        for process in self.offspring() if sessions else ():
            if process.session in sessions:
                process.send(signal.SIGKILL)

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
