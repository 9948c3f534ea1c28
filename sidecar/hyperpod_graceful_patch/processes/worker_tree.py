"""One worker during a drain: its ranks, and what stands between them and the agent."""

import signal
import time

from .. import variables, waiting
from ..core.history import INTERRUPTED_CODE, Worker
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
                process.send(variables.HOLD_AT_WAIT_SIGNAL if copies_output else variables.HOLD_SIGNAL)
                self._held.append(process)
            elif not copies_output and not _serves_ranks(process):
                process.send(signal.SIGSTOP)
                self._stopped.append(process)

    def await_hold(self, deadline: float) -> None:
        def in_place() -> bool:
            held = (each.ignores(variables.HOLD_SIGNAL) or not each.alive() for each in self._held)
            return all(held) and all(each.is_stopped() or not each.alive() for each in self._stopped)

        waiting.until(in_place, deadline, 0.001)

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
                if not worker.failed and not worker.accepts(code):
                    worker.rank_code, worker.exited_at = code, time.monotonic()
        if all_exited and worker.rank_code is None and (self._held or self._stopped):
            worker.rank_code = next(iter(self._codes.values()), INTERRUPTED_CODE)

    def _release(self) -> None:
        """As on stock they get SIGTERM, so that a script's trap runs."""
        self._released = True
        for process in self._between:
            process.send(signal.SIGKILL if process.ignores(signal.SIGTERM) else signal.SIGTERM)
        for process in self._stopped:
            process.send(signal.SIGCONT)


def _serves_ranks(process: Process) -> bool:
    # A nested torchrun hosts torch's store, which a save may need.
    return b"pt_tcpstore" in b" ".join(process.thread_names())
