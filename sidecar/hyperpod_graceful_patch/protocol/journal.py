"""The lines of a Slurm job's journal. Times are seconds since 1970."""

from dataclasses import dataclass

from .codec import Verbatim
from .records import Checkpoint, Failure


@dataclass(frozen=True)
class Run:
    """Begins a job. Slurm uses an id again in time, so earlier lines of the file are another job's."""

    job: str
    name: str
    run_id: str
    submission: str  # Tells this job from any other, and lasts through requeues.
    log: Verbatim | None = None


@dataclass(frozen=True)
class Start:
    number: int  # Slurm's count of restarts.
    at: float
    nodes: str = ""


@dataclass(frozen=True)
class Resumed:
    at: float
    step: int


@dataclass(frozen=True)
class Verdict:
    at: float
    verdict: str


@dataclass(frozen=True)
class Saved:
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Warned:
    at: float
    kind: str  # As in an Incident.
    text: str


@dataclass(frozen=True)
class StepEnd:
    """Of a step that has trained."""

    at: float
    slurm_step: str
    outcome: str
    exit: int
    detail: str
    failure: Failure | None = None


@dataclass(frozen=True)
class End:
    """Of one start. If there are two, the later one holds."""

    at: float
    outcome: str  # "completed", "failed", "requeued", "interrupted", "cancelled" or "stalled"
    exit: int
    detail: str
    cause: str | None = None
    batch_flag: int = 0  # Slurm's. It grows when Slurm itself requeues a job that has exited.


Entry = Run | Start | Resumed | Verdict | Saved | Warned | StepEnd | End
