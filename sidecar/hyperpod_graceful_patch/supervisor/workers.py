"""The workers as processes: their exits, the ranks below them and their stacks."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator

from ..config import PatchConfig
from ..core.history import History
from ..core.worker import Worker
from ..links.endpoints import Endpoints
from ..links.ranks import RankServer
from ..processes import logs, proc, ranks, stacks
from ..processes.worker_tree import WorkerTree

# It gives a worker's exit code as subprocess does, or None while the worker runs.
Poll = Callable[[], int | None]


class Workers:
    """`on_exit` is called under the lock when workers or their ranks have exited."""

    def __init__(
        self,
        config: PatchConfig,
        history: History,
        lock: "threading.RLock",
        server: RankServer,
        on_exit: Callable[[], None],
    ) -> None:
        self._config, self._history, self._lock = config, history, lock
        self._server, self._on_exit = server, on_exit
        self._stacks: stacks.Stacks | None = None
        self._polls: dict[Worker, Poll] = {}
        self._oom_kills = 0

    def serve(self, endpoints: Endpoints) -> None:
        self._stacks = stacks.Stacks(endpoints.stacks_file)
        self._server.start(endpoints.listener)

    def follow(self, polls: dict[Worker, Poll]) -> None:
        self._oom_kills = proc.oom_kills()
        self._polls.update(polls)

    def collect(self, first: int | None = None) -> None:
        """Notes the exits of workers, beginning with the one whose pid is `first`."""
        with self.noting_exits():
            for worker in sorted(self._polls, key=lambda worker: worker.pid != first):
                if (code := self._polls[worker]()) is not None:
                    del self._polls[worker]
                    self._history.exited(worker, code)

    @contextlib.contextmanager
    def noting_exits(self) -> Iterator[None]:
        """Holds the lock, and afterwards looks into each worker that has failed meanwhile."""
        with self._lock:
            before = {worker: worker.result for worker in self._history.current.workers}
            yield
            changed = [worker for worker, result in before.items() if worker.result != result]
            for worker in changed:
                if worker.failed:
                    worker.oom_killed = proc.oom_kills() > self._oom_kills
                    worker.last_lines = logs.last_lines(worker.logs)
            if changed:
                self._on_exit()

    def trees(self, workers: list[Worker], number: int, in_loop: Collection[int]) -> list[WorkerTree]:
        table = proc.everything() if workers else []
        found = []
        for worker in workers:
            leader = proc.find(worker.pid)
            tree = ranks.find(worker, leader, table, number, in_loop) if leader else ranks.Tree()
            found.append(WorkerTree(worker, tree))
        return found

    def show_stacks(self, trees: list[WorkerTree] | None = None) -> None:
        """Without trees, it looks up the ranks of all running workers."""
        attempt, named = self._history.current, {}
        trees = trees or self.trees(attempt.running, self._config.drain_signal, ())
        found = self._stacks.collect([rank for tree in trees for rank in tree.ranks]) if self._stacks else {}
        for tree in trees:
            for rank in filter(found.__contains__, tree.ranks):
                number = attempt.global_rank(tree.worker)
                alone = number is not None and len(tree.ranks) == 1
                named[f"rank {number}" if alone else f"pid {rank.pid}"] = tree.worker.last_lines = found[rank]
        stacks.show(named)
