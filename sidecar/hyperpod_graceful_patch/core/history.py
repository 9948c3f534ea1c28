"""This pod's attempts, and the events that change them. It does no I/O, so tests can replay any history."""

import time
from collections.abc import Callable

from ..protocol import sidecar_link
from .attempt import POST_TRAIN, Attempt, AttemptState, Event, Fault, Start
from .worker import Worker

# The user's preStop hook can stop the workers this long before the sidecar's has marked the pod as going.
HOOK_SECONDS = 1.0

_ATTEMPTS_KEPT = 5


class History:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.latest: Attempt | None = None  # This one decides the outcome.
        self.current = Attempt(began=clock())  # This one owns the workers that there are now.
        self.attempts: list[Attempt] = []  # The latest few that were started.
        self.training_at_termination = False
        self.gave_up: str | None = None  # Why this pod no longer waits for another's replacement.

    def attempt_fields(self) -> tuple[int | None, int | None, str | None]:
        """The `rank`, `attempt` and `training` of an AgentState and of the outcome record."""
        start = self.latest.start if self.latest else None
        training = self.training_at_termination or self.current.training
        return (start.node_rank, start.number, start.key if training else None) if start else (None,) * 3

    def is_current(self, notice: sidecar_link.Notice) -> bool:
        """Whether the operator's notice is about the attempt under way, and is not late."""
        attempt = self.current
        if not attempt.start or notice.attempt not in (attempt.start.key, sidecar_link.ANY_ATTEMPT):
            return False
        return (notice.age or 0.0) <= min(sidecar_link.NOTICE_SECONDS, self.clock() - attempt.began)

    def record(self, *events: Event) -> None:
        for event in events:
            self.current.record(event, self.clock())

    def started(self, start: Start, now: float, keep_workers: bool = False) -> None:
        before, attempt = self.current, Attempt(start, self.clock(), now)
        if keep_workers and before.running:
            attempt.stage, attempt.is_last_stage = before.stage, before.is_last_stage
            attempt.workers = before.workers
        self.latest = self.current = attempt
        self.attempts = [*self.attempts, attempt][-_ATTEMPTS_KEPT:]

    def spawned(self, stage: str, is_last_stage: bool, workers: list[Worker]) -> None:
        """The workers replace those of an earlier stage, and those that had their local ranks."""
        if self.current.stopped:
            self.current = Attempt(began=self.clock())
        attempt = self.current
        earlier = attempt.workers if attempt.stage == stage else []
        places = {worker.local_rank: worker for worker in [*earlier, *workers]}
        attempt.stage, attempt.is_last_stage, attempt.workers = stage, is_last_stage, list(places.values())

    def exited(self, worker: Worker, code: int) -> None:
        worker.exited(code, self.clock())
        if worker.failed and worker in self.current.workers:
            self.latest = self.current

    def faulted(self, fault: Fault) -> None:
        attempt = self.latest = self.current
        is_explained = any(worker.failed for worker in attempt.workers) and not fault.is_log_rule
        # With an abort reason, it is we who have made the launcher report a fault.
        if not (attempt.abort_reason or is_explained or attempt.fault):
            attempt.fault = fault
        self.record(Event.FAULTED, Event.ENDED)

    def stopped(self) -> None:
        self.current.interrupt("a restart")
        self.record(Event.STOPPED)

    def notified(self, why: str, is_preemption: bool = False) -> bool:
        """Marks the attempt as one that cannot complete. Returns False if that is known, or too late."""
        attempt = self.current
        if not attempt.start or attempt.notice or attempt.stopped or attempt.state is AttemptState.COMPLETED:
            return False
        attempt.preempted |= is_preemption and attempt.training
        # Workers that have just exited 0 are interrupted too, as they may have stopped with their peers.
        attempt.notice = attempt.interrupted_by = why
        self.record(Event.NOTIFIED)
        return True

    def pod_going(self, why: str, is_preemption: bool = False) -> bool:
        """The pod is terminating, and SIGTERM is still to come. Returns False if that changes nothing."""
        if self.current.stage == POST_TRAIN or self.current.ended or not self.notified(why, is_preemption):
            return False
        self._expect_sigterm()
        return True

    def terminated(self, cause: str) -> None:
        self.training_at_termination = self.current.training
        self.current.preempted |= self.current.training
        self.record(Event.TERMINATED)
        self._expect_sigterm()
        if self.current.stage != POST_TRAIN:  # A post-train script is left to finish.
            self.current.interrupt(cause)

    def _expect_sigterm(self) -> None:
        """The user's preStop hook may send it to the workers, and so may whoever signals every process."""
        for worker in self.current.workers:
            worker.expects_sigterm |= worker.code is None or self.clock() - worker.exited_at < HOOK_SECONDS
