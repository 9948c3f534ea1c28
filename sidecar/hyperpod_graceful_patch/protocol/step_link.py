"""Under Slurm, what the parent of each task and our `srun` tell each other. Each sends its whole state."""

from dataclasses import dataclass

from .records import AttemptReport, OutcomeRecord


@dataclass(frozen=True)
class TaskState:
    job: str
    step: str  # A rerun within one srun, as by HyperPod's auto-resume, has a new one.
    task: int
    tasks: int
    hub_host: str = ""
    hub_port: int = 0  # Only the task that has the job link's hub gives one.
    is_stopping: bool = False
    is_apart: bool = False  # Its ranks do not train with the other tasks'.
    is_protected: bool = False  # A drain would keep its work.
    attempt: AttemptReport | None = None  # Only node rank 0 sends it, since all have the same.
    record: OutcomeRecord | None = None


@dataclass(frozen=True)
class StepState:
    hub_host: str = ""
    hub_port: int = 0
    expects_all: bool = True  # Every task has a parent, or may be about to get one.
    stop: str | None = None  # Why every task is to drain and end.
    kill_at: float | None = None  # When Slurm sends SIGKILL, by the wall clock.
