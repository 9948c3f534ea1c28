"""What has happened to this agent's attempts and workers.

Does no I/O: callers report each change, so tests can replay any history.
"""

from dataclasses import dataclass, field

from .. import protocol

PRE_TRAIN, TRAIN, POST_TRAIN = "pre-train", "train", "post-train"


@dataclass(eq=False)
class Worker:
    local_rank: int
    pid: int
    code: int | None = None  # as subprocess gives it: -N for signal N
    exit_order: int = 0
    signals: set[int] = field(default_factory=set)  # sent by us or by the agent
    missed_deadline: bool = False

    @property
    def failed(self) -> bool:
        if self.code in (None, 0) or self.missed_deadline:
            return False
        return not any(self.code in (-number, 128 + number) for number in self.signals)


@dataclass(frozen=True)
class Start:
    """What the training operator's /start said."""

    number: int = 0
    nodes: int = 1
    node_rank: int = 0

    @property
    def key(self) -> str:
        """Names the attempt across pods. The size is in it as a resize may keep the number."""
        return f"{self.number}/{self.nodes}"


@dataclass(eq=False)
class Attempt:
    start: Start | None = None  # None: workers that in-process restart runs ahead of /start
    began: float = 0.0
    stage: str | None = None  # the latest one, since a stage starts only when the one before succeeded
    last_stage: bool = False
    workers: list[Worker] = field(default_factory=list)
    fault: str | None = None  # the agent's reason for reporting `faulted`
    interrupted_by: str | None = None
    notice: str | None = None  # why the attempt cannot complete, such as a peer's termination
    reported_complete: bool = False
    halted: bool = False  # the agent has gone on to stop or pause the workers

    @property
    def running(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.code is None]

    @property
    def finished(self) -> bool:
        done = all(
            worker.code == 0 and not (worker.signals or worker.missed_deadline) for worker in self.workers
        )
        return self.last_stage and done and self.interrupted_by is None

    def interrupt(self, cause: str) -> None:
        if not self.finished:
            self.interrupted_by = self.interrupted_by or cause


class History:
    def __init__(self) -> None:
        self.latest: Attempt | None = None  # the one that decides the outcome
        self.current = Attempt()  # the one that owns the workers there are now
        self.preempted: str | None = None  # the attempt that was training when termination began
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
        return rank, number, self.preempted or self.training

    def started(self, start: Start, now: float) -> None:
        before, attempt = self.current, Attempt(start, now)
        if before.running:  # in-process restart: the workers outlive the attempt
            attempt.stage, attempt.last_stage = before.stage, before.last_stage
            attempt.workers = before.workers
        self.latest = self.current = attempt

    def spawned(self, stage: str, last_stage: bool, workers: list[Worker]) -> None:
        if self.current.halted:
            self.current = Attempt()
        self.current.stage, self.current.last_stage, self.current.workers = stage, last_stage, workers

    def exited(self, worker: Worker, code: int) -> None:
        self._exits += 1
        worker.code, worker.exit_order = code, self._exits
        if worker.failed and worker in self.current.workers:
            self.latest = self.current

    def completed(self) -> None:
        self.current.reported_complete = True

    def faulted(self, reason: str) -> None:
        self.latest = self.current
        if not self.abort_reason:  # otherwise the patch made the agent say so
            self.current.fault = self.current.fault or reason

    def stop_requested(self) -> None:
        self.current.interrupt("/stop")

    def halted(self) -> None:
        self.current.interrupt("a restart")
        self.current.halted = True

    def notified(self, key: str, why: str, at: float, now: float) -> bool:
        """Takes a peer notice, unless it is late, repeated, or about another attempt."""
        attempt = self.current
        if not attempt.start or key not in (attempt.start.key, protocol.ANY_ATTEMPT):
            return False
        if attempt.notice or attempt.halted or attempt.reported_complete:
            return False
        if not attempt.began <= at or abs(now - at) > protocol.NOTICE_SECONDS:
            return False
        # Workers that have just exited 0 are interrupted too: they may have stopped with their peers.
        attempt.notice = attempt.interrupted_by = why
        return True

    def terminated(self, cause: str) -> None:
        self.preempted = self.training
        if self.current.stage != POST_TRAIN:  # a post-train script is left to finish
            self.current.interrupt(cause)
