"""One worker during a drain: its ranks, and the processes that stand between them and the launcher."""

import signal
import time

from .. import variables, waiting
from ..core.worker import INTERRUPTED_CODE, Worker
from . import ranks
from .proc import Process


class WorkerTree:
    def __init__(self, worker: Worker, tree: ranks.Tree) -> None:
        self.worker, self.ranks, self._between = worker, tree.ranks, tree.between
        self._codes: dict[Process, int] = {}
        self._stopped: list[Process] = []
        self._held: list[Process] = []
        self._released = False

    @property
    def is_direct(self) -> bool:
        return not self._between

    def hold(self) -> None:
        """Keeps what stands in between from killing a rank, reaping it, or going on when it has exited."""
        outputs = {rank.pipe(descriptor) for rank in self.ranks for descriptor in (1, 2)}
        for process in self._between:
            copies_output = not outputs.isdisjoint(process.open_pipes() - {process.pipe(1), process.pipe(2)})
            if ranks.has_our_module(process):
                if not process.ignores(variables.HOLD_SIGNAL):  # It is held already, and would resume.
                    process.send(variables.HOLD_AT_WAIT_SIGNAL if copies_output else variables.HOLD_SIGNAL)
                self._held.append(process)
            # A launcher that hosts torch's store must keep running, since a save may need the store.
            elif not copies_output and not process.has_thread(b"pt_tcpstore"):
                process.send(signal.SIGSTOP)
                self._stopped.append(process)

    def await_hold(self, deadline: float) -> None:
        def in_place() -> bool:
            held = (each.ignores(variables.HOLD_SIGNAL) or not each.alive() for each in self._held)
            return all(held) and all(each.is_stopped() or not each.alive() for each in self._stopped)

        waiting.until(in_place, deadline, 0.001)

    def resume(self) -> None:
        """Lets what was held go on, as if there had been no drain."""
        for process in self._held:
            process.send(variables.HOLD_AT_WAIT_SIGNAL)
        for process in self._stopped:
            process.send(signal.SIGCONT)

    def send(self, number: int, targets: list[Process]) -> None:
        handlers = [process for process in targets if process.catches(number)]
        # It may be saving for the launcher's own signal, and must not die now.
        if self.worker.signals - {number}:
            targets = handlers
            self.worker.signalled(number)
        else:
            ignored = any(process.ignores(number) for process in targets)
            self.worker.signalled(number, has_handler=len(handlers) == len(targets) or ignored)
        for process in targets:
            process.send(number)

    def has_ended(self) -> bool:
        """Notes the ranks' exit codes, and ends what stands in between once they have all exited."""
        running = [rank for rank in self.ranks if rank.alive()]
        if self._between and not self._released:
            self._note_codes(all_exited=not running)
            if not running:
                self._release()
        return not running and self.worker.code is not None

    def _note_codes(self, all_exited: bool) -> None:
        worker = self.worker
        for rank in self.ranks:
            if rank not in self._codes and (code := rank.exit_code()) is not None:
                self._codes[rank] = code
                if not worker.ended_badly and not worker.is_expected(code):
                    worker.ranks_exited(code, time.monotonic())
        if all_exited and (self._held or self._stopped):
            worker.ranks_exited(next(iter(self._codes.values()), INTERRUPTED_CODE), time.monotonic())

    def _release(self) -> None:
        """The processes in between get SIGTERM, as on stock, so that a script's trap runs."""
        self._released = True
        for process in self._between:
            process.send(signal.SIGKILL if process.ignores(signal.SIGTERM) else signal.SIGTERM)
        for process in self._stopped:
            process.send(signal.SIGCONT)
