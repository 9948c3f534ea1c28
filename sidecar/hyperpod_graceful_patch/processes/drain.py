"""Signals the ranks, waits for them, and at the deadline kills what is left."""

import os
import signal
import time
from collections.abc import Callable

from .. import console, waiting
from ..core.history import Worker
from . import proc, ranks
from .proc import Process

_KILL_SECONDS = 1.0  # a process stuck in a driver never dies, and must not keep us
_WORKER_VARIABLE = "TORCHELASTIC_RUN_ID"


class Drain:
    def __init__(self, workers: list[Worker], collect: Callable[[], None]) -> None:
        self._collect = collect
        self._workers = workers
        self._leaders = {worker: leader for worker in workers if (leader := proc.find(worker.pid))}
        self._targets: dict[Worker, list[Process]] = {}

    def send(self, number: int) -> None:
        table: list[Process] = []
        for worker, leader in self._leaders.items():
            if number in worker.signals:
                continue
            if ranks.is_python(leader):
                found = [leader]  # the common case needs no look at other processes
            else:
                table = table or proc.everything()
                found = ranks.targets(leader, table, number)
            if worker.signals:  # the worker may be saving for a graceful /stop, which must not be cut short
                found = [process for process in found if process.catches(number)]
            self._targets[worker] = found
        for worker, found in self._targets.items():
            worker.signals.add(number)
            for process in found:
                process.send(number)

    def finish(self, deadline: float) -> None:
        """Nothing is killed before the deadline, and nothing is left after it."""
        if waiting.until(lambda: not self._unfinished(), deadline) and self._leaders:
            self._wait_for_helpers(deadline)
        for worker in self._unfinished():
            worker.missed_deadline = True
        if not waiting.until(self._kill, time.monotonic() + _KILL_SECONDS):
            console.say(f"giving up on what SIGKILL does not end: {_names(self._survivors())}")

    def _unfinished(self) -> list[Worker]:
        self._collect()
        return [
            worker
            for worker in self._workers
            if worker.code is None or any(process.alive() for process in self._targets.get(worker, []))
        ]

    def _wait_for_helpers(self, deadline: float) -> None:
        # What these workers started may still be writing or uploading the checkpoint.
        since = min(leader.started for leader in self._leaders.values())

        def helpers() -> list[Process]:
            return [process for process in self._survivors() if process.started >= since]

        if waiting.until(lambda: not helpers(), min(deadline, time.monotonic() + 1), 0.02):
            return
        console.say(f"the workers have exited; waiting for what they started: {_names(helpers())}")
        if not waiting.until(lambda: not helpers(), deadline, 0.05):
            console.say(f"killing at the deadline: {_names(helpers())}")

    def _kill(self) -> bool:
        survivors = self._survivors()
        for process in survivors:
            process.send(signal.SIGKILL)
        self._collect()
        return not survivors

    def _survivors(self) -> list[Process]:
        """Whatever a worker started. The agent may have other children, such as the script's `tee`."""
        table = proc.everything()
        leaders = {leader.pid: leader for leader in self._leaders.values()}
        roots = [
            process
            for process in proc.descendants([os.getpid()], table)
            if process.session in leaders
            or (process.pid in leaders and process.started == leaders[process.pid].started)
            or process.has_variable(_WORKER_VARIABLE)
        ]
        return list(dict.fromkeys([*roots, *proc.descendants([root.pid for root in roots], table)]))


def _names(found: list[Process]) -> str:
    return ", ".join(f"{process.name!r} (pid {process.pid})" for process in found[:8])
