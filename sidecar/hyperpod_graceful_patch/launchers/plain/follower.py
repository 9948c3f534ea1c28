"""Follows ranks as one attempt, and holds whatever stands above them during a drain."""

import os
import signal
import time
from collections.abc import Callable

from ...core.attempt import Start
from ...core.worker import INTERRUPTED_CODE, Worker, WorkerState
from ...links.ranks import RankConnection
from ...processes import command, ranks
from ...processes.command import Command
from ...processes.proc import Process
from ...processes.worker_tree import WorkerTree
from ...protocol import rank_link
from ...supervisor.supervisor import Supervisor
from ..launcher import Launcher

_HOLD_SECONDS = 0.3


class PlainRanks(Launcher):
    """One attempt. Each worker is a rank, or like Lightning's rank 0 has the other ranks below it."""

    def __init__(self, supervisor: Supervisor, whole: Command, start: Start) -> None:
        supervisor.begin_attempt(start)
        self.attempt = self._attempt = supervisor.history.current
        self.around: set[Process] = set()  # The launchers and scripts above the workers.
        self._supervisor, self._command = supervisor, whole
        self._processes: list[Process] = []
        self._in_loop: dict[Worker, bool] = {}
        self._held: WorkerTree | None = None

    def adopt(self, process: Process) -> None:
        rank = process.variable("RANK").decode(errors="replace")
        is_rank = rank.isdecimal() and process.has_variable("LOCAL_RANK")
        worker = Worker(len(self._processes), process.pid, rank=int(rank) if is_rank else None)
        self._processes.append(process)
        self.around.update(command.ancestors(process.pid))
        self._supervisor.add_workers({worker: self._poll(worker, process)})
        start = self._attempt.start or Start()
        text = f"attempt {start.number} as node rank {start.node_rank}: train x{len(self._processes)}"
        self._supervisor.report("running", text)

    def on_message(self, connection: RankConnection, message: object) -> None:
        if not isinstance(message, rank_link.Loop):
            return
        if worker := ranks.worker_of(connection.pid, self._attempt.workers):
            self._in_loop[worker] = message.state == "training"

    def hold(self) -> None:
        running = [each for each in self._processes if each.alive()]
        above = [each for process in running for each in command.ancestors(process.pid)]
        tree = self._held = WorkerTree(self._attempt.workers[0], ranks.Tree(running, [*dict.fromkeys(above)]))
        tree.hold()
        tree.await_hold(time.monotonic() + _HOLD_SECONDS)

    def release(self) -> None:
        if self._held:
            self._held.resume()

    def _poll(self, worker: Worker, process: Process) -> Callable[[], int | None]:
        def poll() -> int | None:
            if process.pid == self._command.pid and process.parent == os.getpid():
                return self._command.status
            if process.alive():
                return None
            code = process.exit_code()
            return self._likely_code(worker) if code is None else code

        return poll

    def _likely_code(self, worker: Worker) -> int:
        """The worker's own parent has reaped it, so only its messages tell how it ended."""
        if worker.raised:
            return 1
        if worker.signals or worker.state in (WorkerState.ASKED_TO_SAVE, WorkerState.SAVED):
            return INTERRUPTED_CODE
        if any(other.failed for other in self._attempt.workers):
            worker.signalled(signal.SIGTERM)  # Its launcher has stopped it.
            return INTERRUPTED_CODE
        return 1 if self._in_loop.get(worker) else 0


def is_from_rank(message: object) -> bool:
    """Whether only a process that trains would send this. Kubeflow gives RANK to every process of a pod."""
    if isinstance(message, rank_link.Announce):
        is_given_rank = message.stage == "started" and message.local_rank is not None
        return is_given_rank or message.stage in ("joined", "training")
    return isinstance(message, rank_link.Loop | rank_link.LogLine | rank_link.Fresh | rank_link.Saved)


def silent_ranks() -> list[Process]:
    """The innermost Pythons that have loaded torch. They may be loading a model, or use no process group."""
    found = [
        each for each in command.processes() if each.has_loaded("libtorch") and not ranks.is_helper(each)
    ]
    above = {each for process in found for each in command.ancestors(process.pid)}
    return [each for each in found if each not in above]
