"""What has happened to this agent's attempts and workers.

Does no I/O: callers report each change, so tests can replay any history.
"""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import protocol
from ..protocol import Checkpoint, Failure, Incident, Notice, Raised

PRE_TRAIN, TRAIN, POST_TRAIN = "pre-train", "train", "post-train"
INTERRUPTED_CODE = 128 + signal.SIGTERM

# The training operator may hold `faulted` against the node, so a healthy pod waits this long for /stop.
STOP_SECONDS = 30.0
# The user's preStop hook can stop the workers this long before the sidecar's has marked the pod as going.
HOOK_SECONDS = 1.0

_ATTEMPTS_KEPT = 5


@dataclass(eq=False)
class Worker:
    """A process that the agent started. It is a rank itself, or has ranks below it."""

    local_rank: int
    pid: int
    logs: tuple[str, ...] = ()  # the files of --tee or --redirects
    code: int | None = None  # as subprocess gives it: -N for signal N
    rank_code: int | None = None  # of its ranks, if a drain held what stands in between
    exit_order: int = 0
    exited_at: float = 0.0
    signals: set[int] = field(default_factory=set)  # sent by us or by the agent
    handled: bool | None = None  # whether a rank had a handler for the drain signal
    asked_to_save: bool = False  # its ranks got a request in place of the signal
    ran_to_end: bool = False  # and they reached their last step instead
    hook_may_stop: bool = False  # the user's preStop hook runs, and may send SIGTERM itself
    missed_deadline: bool = False
    oom_killed: bool = False
    raised: Raised | None = None  # by a rank
    raised_below: Raised | None = None  # by another Python, which counts only if the worker then fails
    last_lines: tuple[str, ...] = ()

    @property
    def result(self) -> int | None:
        return self.code if self.rank_code is None else self.rank_code

    def accepts(self, code: int | None) -> bool:
        """Whether that exit code is no failure, given what the worker has been told."""
        signals = {*self.signals, signal.SIGTERM} if self.hook_may_stop else self.signals
        codes = [0, *(code for number in signals for code in (-number, 128 + number))]
        return code in codes or (code == INTERRUPTED_CODE and (bool(signals) or self.asked_to_save))

    @property
    def answered(self) -> bool:
        return self.accepts(self.result)

    @property
    def failed(self) -> bool:
        if self.raised and self.result != 0:
            return True  # even if it has not exited, or was killed before it could
        return self.result is not None and not (self.missed_deadline or self.answered)

    @property
    def finished(self) -> bool:
        undisturbed = not self.signals and (self.ran_to_end or not self.asked_to_save)
        return self.code == 0 and undisturbed and not self.missed_deadline


@dataclass(frozen=True)
class Start:
    """What the training operator's /start said."""

    number: int = 0
    nodes: int = 1
    node_rank: int = 0
    master: str = ""

    @property
    def key(self) -> str:
        """Names the attempt across pods. The size is in it as a resize may keep the number."""
        return f"{self.number}/{self.nodes}"


@dataclass(frozen=True)
class Fault:
    """Why the agent reported `faulted`, where no worker's exit explains it."""

    reason: str
    message: str
    at: float
    lines: tuple[str, ...] = ()


@dataclass(eq=False)
class Attempt:
    """Its times are by the history's monotonic clock, except `began_wall`."""

    start: Start | None = None  # None: workers that in-process restart runs ahead of /start
    began: float = 0.0
    began_wall: float = 0.0
    stage: str | None = None  # the latest one, since a stage starts only when the one before succeeded
    last_stage: bool = False
    workers: list[Worker] = field(default_factory=list)
    fault: Fault | None = None
    interrupted_by: str | None = None
    notice: str | None = None  # why the attempt cannot complete, such as a peer's termination
    noticed_at: float | None = None
    terminated_at: float | None = None
    drain_began: float | None = None
    drain_ended: float | None = None
    preempted: bool = False
    reported_complete: bool = False
    halted: bool = False  # the agent has gone on to stop or pause the workers
    ended: float | None = None
    first_failure: Failure | None = None  # of all pods, as the hub has told it
    resumed_step: int | None = None
    resume_check: str | None = None
    fresh_loops: list[str] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    drain_checkpoint: Checkpoint | None = None
    not_saved: str | None = None  # why the ranks that were asked to save did not

    @property
    def running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.code is None]

    @property
    def finished(self) -> bool:
        done = self.last_stage and all(worker.finished for worker in self.workers)
        ran_to_end = bool(self.workers) and all(worker.ran_to_end for worker in self.workers)
        return done and (self.interrupted_by is None or ran_to_end)

    @property
    def under_way(self) -> bool:
        """Whether the other pods still count on this one."""
        over = self.halted or self.finished or self.stage == POST_TRAIN
        return self.start is not None and not over

    def interrupt(self, cause: str) -> None:
        if not self.finished:
            self.interrupted_by = self.interrupted_by or cause

    def wall_time(self, moment: float) -> float:
        return self.began_wall + moment - self.began


class History:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.latest: Attempt | None = None  # the one that decides the outcome
        self.current = Attempt(began=clock())  # the one that owns the workers there are now
        self.attempts: list[Attempt] = []  # the latest few that had a /start
        self.training_at_termination: str | None = None
        self._exits = 0

    @property
    def training(self) -> str | None:
        """The key of the attempt whose peers depend on workers that run here."""
        attempt = self.current
        busy = attempt.running and not attempt.halted and attempt.stage != POST_TRAIN
        return attempt.start.key if attempt.start and busy else None

    @property
    def abort_reason(self) -> str | None:
        """Why the attempt under way must not go on to succeed."""
        return None if self.current.halted else self.current.notice

    def attempt_fields(self) -> tuple[int | None, int | None, str | None]:
        """The `rank`, `attempt` and `training` of the agent's state and of the outcome record."""
        start = self.latest.start if self.latest else None
        rank, number = (start.node_rank, start.number) if start else (None, None)
        return rank, number, self.training_at_termination or self.training

    def started(self, start: Start, now: float) -> None:
        before, attempt = self.current, Attempt(start, self.clock(), now)
        if before.running:  # with in-process restart the workers outlive the attempt
            attempt.stage, attempt.last_stage = before.stage, before.last_stage
            attempt.workers = before.workers
        self.latest = self.current = attempt
        self.attempts = [*self.attempts, attempt][-_ATTEMPTS_KEPT:]

    def spawned(self, stage: str, last_stage: bool, workers: list[Worker]) -> None:
        if self.current.halted:
            self.current = Attempt(began=self.clock())
        self.current.stage, self.current.last_stage, self.current.workers = stage, last_stage, workers

    def exited(self, worker: Worker, code: int) -> None:
        self._exits += 1
        worker.code, worker.exit_order, worker.exited_at = code, self._exits, self.clock()
        if worker.failed and worker in self.current.workers:
            self.latest = self.current

    def completed(self) -> None:
        self.current.reported_complete = True
        self.ended()

    def faulted(self, reason: str, message: str = "", lines: tuple[str, ...] = ()) -> None:
        attempt = self.latest = self.current
        # With an abort reason it is the patch that has made the agent say so.
        explained = any(worker.failed for worker in attempt.workers) and not reason.startswith("Log")
        if not (self.abort_reason or explained or attempt.fault):
            attempt.fault = Fault(reason, message, self.clock(), lines)
        self.ended()

    def stop_requested(self) -> None:
        self.current.interrupt("/stop")

    def halted(self) -> None:
        self.current.interrupt("a restart")
        self.current.halted = True

    def ended(self) -> None:
        self.current.ended = self.current.ended or self.clock()

    def is_current(self, notice: Notice, now: float) -> bool:
        """Whether the operator's notice is about the attempt under way, and not late."""
        attempt = self.current
        if not attempt.start or notice.attempt not in (attempt.start.key, protocol.ANY_ATTEMPT):
            return False
        if notice.age is not None:
            return notice.age <= min(protocol.NOTICE_SECONDS, self.clock() - attempt.began)
        return attempt.began_wall <= notice.at and abs(now - notice.at) <= protocol.NOTICE_SECONDS

    def notified(self, why: str) -> bool:
        """Marks the attempt as one that cannot complete. Returns False if that is known, or too late."""
        attempt = self.current
        if not attempt.start or attempt.notice or attempt.halted or attempt.reported_complete:
            return False
        # Workers that have just exited 0 are interrupted too: they may have stopped with their peers.
        attempt.notice = attempt.interrupted_by = why
        attempt.noticed_at = self.clock()
        return True

    def pod_going(self, why: str) -> bool:
        """The pod is terminating, and SIGTERM is still to come. Returns False if that changes nothing."""
        if self.current.stage == POST_TRAIN or self.current.ended or not self.notified(why):
            return False
        for worker in self.current.workers:
            worker.hook_may_stop = worker.code is None or self.clock() - worker.exited_at < HOOK_SECONDS
        return True

    def withholds_result(self, hook_expected: bool) -> bool:
        """Whether the agent is to go on saying `running` although workers have exited."""
        attempt = self.current
        exits = [worker.exited_at for worker in attempt.workers if worker.code is not None]
        if not exits or not attempt.start or attempt.halted or attempt.ended:
            return False
        since = self.clock() - max(*exits, attempt.drain_ended or 0.0)
        if attempt.notice:
            return since < STOP_SECONDS
        return hook_expected and attempt.stage != POST_TRAIN and since < HOOK_SECONDS

    def terminated(self, cause: str) -> None:
        self.training_at_termination = self.training
        self.current.terminated_at = self.clock()
        self.current.preempted |= bool(self.training)
        if self.current.stage != POST_TRAIN:  # a post-train script is left to finish
            self.current.interrupt(cause)
