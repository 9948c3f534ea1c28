"""One try at training, from the start of its workers to their end."""

import enum
from dataclasses import dataclass, field

from ..protocol.rank_link import Loss, Rescued
from ..protocol.records import INEXACT, Checkpoint, Failure, Incident
from .worker import Worker, WorkerState

PRE_TRAIN, TRAIN, POST_TRAIN = "pre-train", "train", "post-train"

_CHECKPOINTS_KEPT = 5
_FIRST_LINK_PORT, _LINK_PORTS = 17100, 900  # They lie below the ephemeral range, and below torch's defaults.


class AttemptState(enum.Enum):
    RUNNING = enum.auto()
    DRAINING = enum.auto()
    DRAINED = enum.auto()
    COMPLETED = enum.auto()
    FAULTED = enum.auto()
    STOPPED = enum.auto()  # The launcher has gone on to stop, pause or replace the workers.


class Event(enum.Enum):
    NOTIFIED = enum.auto()  # The attempt cannot complete, for instance because a peer is terminating.
    TERMINATED = enum.auto()
    DRAIN_BEGAN = enum.auto()
    DRAIN_ENDED = enum.auto()
    COMPLETED = enum.auto()
    FAULTED = enum.auto()
    STOPPED = enum.auto()
    ENDED = enum.auto()


# Each event's new state, and the states that it leads from. In any other state only its time is noted.
_TRANSITIONS = {
    Event.DRAIN_BEGAN: (AttemptState.DRAINING, {AttemptState.RUNNING}),
    Event.DRAIN_ENDED: (AttemptState.DRAINED, {AttemptState.DRAINING}),
    Event.COMPLETED: (AttemptState.COMPLETED, {AttemptState.RUNNING, AttemptState.DRAINED}),
    Event.FAULTED: (AttemptState.FAULTED, {AttemptState.RUNNING, AttemptState.DRAINED}),
    Event.STOPPED: (AttemptState.STOPPED, set(AttemptState)),
}


@dataclass(frozen=True)
class Start:
    """This pod's place in an attempt. The job link's hub listens at `master` and `port`."""

    number: int = 0
    nodes: int = 1
    node_rank: int = 0
    master: str = ""
    port: int = 0
    is_of_tasks: bool = False  # The nodes are the platform's tasks, and it tells them where the hub is.

    @property
    def key(self) -> str:
        """Names the attempt across pods. It includes the size, because a resize may keep the number."""
        return f"{self.number}/{self.nodes}"


def link_port(given: int | None, master_port: int) -> int:
    """Two jobs on one machine have different ports for torch, and so get different ones for the job link."""
    return given or _FIRST_LINK_PORT + master_port % _LINK_PORTS


@dataclass(frozen=True)
class Fault:
    """A failure that the launcher has found, and that no worker's exit explains."""

    reporter: str  # Such as "the agent".
    message: str
    is_log_rule: bool = False
    lines: tuple[str, ...] = ()


@dataclass
class Progress:
    """What the ranks have said of their resumes and checkpoints."""

    resumed_step: int | None = None
    resume_check: str | None = None
    fresh_loops: list[str] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    saving_seconds: float = 0.0
    drain_checkpoint: Checkpoint | None = None
    not_saved_reason: str | None = None  # Why the ranks that a drain asked to save did not.
    finished_folders: list[str] = field(default_factory=list)  # Checkpoints of loops that ran to their end.
    loss: Loss | None = None  # With `checkpoint-on-failure`, the first rank or node that was lost.
    rescue: Rescued | None = None

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Every rank tells of it, so it is counted once."""
        if (checkpoint.step, checkpoint.path) not in [(each.step, each.path) for each in self.checkpoints]:
            self.checkpoints = [*self.checkpoints, checkpoint][-_CHECKPOINTS_KEPT:]
            self.saving_seconds += checkpoint.seconds

    @property
    def is_inexact(self) -> bool:
        return (self.resume_check or "").startswith(INEXACT)


@dataclass(eq=False)
class Attempt:
    """Its times are by the history's monotonic clock, except `began_wall`."""

    start: Start | None = None  # It is None for workers that the launcher runs ahead of an attempt.
    began: float = 0.0
    began_wall: float = 0.0
    state: AttemptState = AttemptState.RUNNING
    times: dict[Event, float] = field(default_factory=dict)  # When each event first happened.
    stage: str | None = None  # The latest one, since a stage starts only when the one before has succeeded.
    is_last_stage: bool = False
    workers: list[Worker] = field(default_factory=list)
    notice: str | None = None  # Why the attempt cannot complete.
    interrupted_by: str | None = None
    preempted: bool = False
    fault: Fault | None = None
    lost_at: float | None = None  # When `progress.loss` became known, if it counts as a failure.
    job_failure: Failure | None = None  # The first failure of all pods, as far as the hub has heard.
    progress: Progress = field(default_factory=Progress)

    def record(self, event: Event, now: float) -> None:
        self.times.setdefault(event, now)
        state, sources = _TRANSITIONS.get(event, (self.state, set()))
        if self.state in sources:
            self.state = state

    def interrupt(self, cause: str) -> None:
        if not self.finished:
            self.interrupted_by = self.interrupted_by or cause

    @property
    def stopped(self) -> bool:
        return self.state is AttemptState.STOPPED

    @property
    def ended(self) -> bool:
        return Event.ENDED in self.times

    @property
    def running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.code is None]

    @property
    def finished(self) -> bool:
        done = self.is_last_stage and all(worker.finished for worker in self.workers)
        ran_to_end = {worker.state for worker in self.workers} == {WorkerState.RAN_TO_END}
        return done and (self.interrupted_by is None or ran_to_end)

    @property
    def under_way(self) -> bool:
        """Whether the other pods still count on this one."""
        return self.start is not None and not (self.stopped or self.finished or self.stage == POST_TRAIN)

    @property
    def training(self) -> bool:
        return self.under_way and bool(self.running)

    @property
    def abort_reason(self) -> str | None:
        """Why the attempt must not go on to succeed."""
        return None if self.stopped else self.notice

    def global_rank(self, worker: Worker) -> int | None:
        if worker.rank is not None or self.start is None or self.stage != TRAIN:
            return worker.rank
        return self.start.node_rank * len(self.workers) + worker.local_rank

    def wall_time(self, moment: float) -> float:
        return self.began_wall + moment - self.began
