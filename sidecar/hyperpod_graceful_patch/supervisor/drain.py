"""The drain: the ranks are told to stop, get until the deadline, and nothing is left after it."""

import math
import time

from .. import console, log, waiting
from ..core.attempt import POST_TRAIN, Event
from ..core.worker import Worker, WorkerState
from ..processes import leftovers, proc
from ..processes.ranks import Tree
from ..processes.worker_tree import WorkerTree
from .supervisor import DrainOrder, Supervisor

_STANDBY_SECONDS = 1.0  # Workers that the launcher has started ahead of an attempt have nothing to save.
_HOLD_SECONDS = 0.3  # A Python inside os.system answers only once its child has exited.


class Drain:
    def __init__(self, supervisor: Supervisor, order: DrainOrder) -> None:
        self._supervisor, self._order = supervisor, order
        self._began = time.monotonic()
        self._trees: dict[Worker, WorkerTree] = {}
        self._asked_to_save = False

    def run(self) -> None:
        """The caller does not hold the lock."""
        supervisor, workload = self._supervisor, self._supervisor.workload
        log.debug("a drain begins: %s", self._order)
        workload.before_drain()

        # Ask the ranks in a loop of ours to save, and signal the others.
        with supervisor.lock:
            what = self._begin()
        if self._trees:
            self._announce(what)

        # Wait for the ranks, and then for what they have left running, such as an upload.
        waiting.until(lambda: not self._unfinished() or time.monotonic() >= self._deadline(), math.inf)
        if late := self._unfinished():
            supervisor.workers.show_stacks(
                [self._trees[worker] for worker in late if self._trees[worker].ranks]
            )
        else:
            leftovers.wait(workload.offspring, self._deadline)

        # Kill whatever is still there, and note how the drain went.
        with supervisor.lock:
            for worker in late:
                worker.enter(WorkerState.MISSED_DEADLINE)
        leftovers.kill(workload.offspring)
        with supervisor.lock:
            self._end()
        workload.after_drain()

    def _deadline(self) -> float:
        limit = (
            self._order.deadline if self._supervisor.history.current.start else self._began + _STANDBY_SECONDS
        )
        return min(limit, self._supervisor.deadline())  # A termination can come during a gang drain.

    def _begin(self) -> str:
        """Returns a few words on what was done."""
        supervisor, number = self._supervisor, self._order.signal
        attempt = supervisor.history.current
        if not self._order.pod_stays:
            supervisor.announce_termination(self._order.cause)
        supervisor.workers.collect()
        running = [worker for worker in attempt.running if not worker.missed_deadline]
        if running:
            attempt.record(Event.DRAIN_BEGAN, supervisor.history.clock())
        if attempt.stage == POST_TRAIN:
            # The script is awaited as a whole, so that it goes on from one command to its next.
            self._trees = {worker: WorkerTree(worker, Tree()) for worker in running}
            return "letting the post-train script finish"
        trees = supervisor.workers.trees(running, number, supervisor.ranks.in_loop)
        self._trees = {tree.worker: tree for tree in trees}
        log.debug("the ranks are %s", [rank.pid for tree in trees for rank in tree.ranks])
        signalled = self._tell_ranks([tree for tree in trees if number not in tree.worker.signals])
        if signalled or not (running or attempt.finished):
            supervisor.peers.tell_cannot_save("has a rank that is not in a training loop")
        self._asked_to_save = any(worker.was_asked_to_save for worker in attempt.workers)
        supervisor.ranks.saves.signal_instead = self._signal_instead
        supervisor.ranks.saves.seconds_left = lambda: self._deadline() - time.monotonic()
        supervisor.ranks.pass_on_news()
        if self._asked_to_save and not signalled:
            return f"asked {len(running)} workers to finish their step and save"
        return f"sent {number.name} to {len(running)} of the {attempt.stage} workers"

    def _tell_ranks(self, trees: list[WorkerTree]) -> bool:
        """Returns whether any rank got the signal."""
        for tree in trees:
            tree.hold()
        signalled, deadline, in_loop = False, time.monotonic() + _HOLD_SECONDS, self._supervisor.ranks.in_loop
        for tree in trees:
            tree.await_hold(deadline)
            if any(rank.pid in in_loop for rank in tree.ranks):
                tree.worker.enter(WorkerState.ASKED_TO_SAVE)
            if others := [rank for rank in tree.ranks if rank.pid not in in_loop]:
                tree.send(self._order.signal, others)
                signalled = True
        return signalled

    def _signal_instead(self, worker: Worker, pid: int) -> None:
        if tree := self._trees.get(worker):
            tree.send(self._order.signal, [process] if (process := proc.find(pid)) else [])

    def _announce(self, what: str) -> None:
        seconds = max(0, self._deadline() - time.monotonic())
        text = f"{self._order.cause}: {what}; waiting up to {seconds:.0f}s"
        self._supervisor.report("draining", text)
        console.say(text)

    def _unfinished(self) -> list[Worker]:
        self._supervisor.workers.collect()
        with self._supervisor.workers.noting_exits():
            return [worker for worker, tree in self._trees.items() if not tree.has_ended()]

    def _end(self) -> None:
        supervisor, attempt = self._supervisor, self._supervisor.history.current
        progress = attempt.progress
        supervisor.workers.collect()
        supervisor.ranks.saves.signal_instead = None
        if self._asked_to_save:
            for worker in attempt.workers:
                # A script that was held around a rank has not run its later commands.
                was_held = worker in self._trees and not self._trees[worker].is_direct
                if supervisor.ranks.ran_to_end(worker) and not was_held:
                    worker.enter(WorkerState.RAN_TO_END)
            # A loop that only calls should_stop reports no save.
            if supervisor.protection.framework != "loop":
                why = supervisor.peers.broken or "the save did not finish"
                progress.not_saved_reason = progress.not_saved_reason or why
        attempt.record(Event.DRAIN_ENDED, supervisor.history.clock())
        supervisor.publish()
