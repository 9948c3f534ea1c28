"""Signals the ranks, waits for them and for what they started, and at the deadline kills what is left."""

import signal
import time
from collections.abc import Callable, Collection

from .. import console, waiting
from ..core.history import Worker
from . import leftovers, proc, ranks
from .proc import Process
from .reaper import WorkerReaper
from .worker_tree import WorkerTree

_HOLD_SECONDS = 0.3  # a Python inside os.system answers only once its child has exited
_KILL_SECONDS = 1.0  # a process that is stuck in a driver never dies, and must not keep the pod


class Drain:
    """`in_loop` holds the pids of ranks that are asked to save, and so get no signal."""

    def __init__(self, workers: list[Worker], reaper: WorkerReaper, number: int, in_loop: Collection[int]):
        self._reaper, self._number, self._in_loop = reaper, number, in_loop
        table = proc.everything() if workers else []
        leaders = {worker: proc.find(worker.pid) for worker in workers}
        self.trees = [
            WorkerTree(worker, ranks.find(leader, table, number, in_loop))
            for worker, leader in leaders.items()
            if leader
        ]

    def begin(self) -> list[Worker]:
        """Returns the workers that got the signal."""
        trees = [tree for tree in self.trees if self._number not in tree.worker.signals]
        for tree in trees:
            tree.hold()
        signalled, deadline = [], time.monotonic() + _HOLD_SECONDS
        for tree in trees:
            tree.await_hold(deadline)
            others = [rank for rank in tree.ranks if rank.pid not in self._in_loop]
            tree.worker.asked_to_save |= len(others) < len(tree.ranks)
            if others:
                self.signal(tree.worker, others)
                signalled.append(tree.worker)
        return signalled

    def signal(self, worker: Worker, targets: list[Process]) -> None:
        handlers = [process for process in targets if process.catches(self._number)]
        if worker.signals - {self._number}:  # it may be saving for a graceful /stop, and must not die now
            targets = handlers
        else:
            ignored = any(process.ignores(self._number) for process in targets)
            worker.handled = worker.handled is not False and (len(handlers) == len(targets) or ignored)
        worker.signals.add(self._number)
        for process in targets:
            process.send(self._number)

    def finish(self, deadline: Callable[[], float], on_late: Callable[[list[WorkerTree]], None]) -> None:
        """Nothing that works is killed before the deadline, and nothing is left after it."""
        while (unfinished := self._unfinished()) and time.monotonic() < deadline():
            time.sleep(0.005)
        if unfinished:
            on_late(unfinished)
        else:
            leftovers.wait(self._reaper.offspring, deadline)
        for tree in unfinished:
            tree.worker.missed_deadline = True
        if not waiting.until(self._kill, time.monotonic() + _KILL_SECONDS):
            names = leftovers.names(self._reaper.offspring())
            console.say(f"giving up on what SIGKILL does not end: {names}")

    def _unfinished(self) -> list[WorkerTree]:
        self._reaper.collect()
        with self._reaper.reporting():
            return [tree for tree in self.trees if not tree.has_ended()]

    def _kill(self) -> bool:
        survivors = self._reaper.offspring()
        for process in survivors:
            process.send(signal.SIGKILL)
        self._reaper.collect()
        return not survivors
