"""How a pod of a local job ended when the rehearsal terminated it."""

from dataclasses import dataclass
from typing import Literal

from hyperpod_graceful_patch.protocol import records

# Jobs with no agent use the agent's states too. None means that the command exited unexpectedly.
JobState = Literal["running", "completed", "faulted"] | None


@dataclass(frozen=True)
class Termination:
    state: JobState  # the job's, just before the pod was terminated
    code: int
    seconds: float  # from SIGTERM to the exit
    record: records.OutcomeRecord | None
    report: records.AttemptReport | None = None  # of its latest attempt

    @property
    def saved(self) -> records.Checkpoint | None:
        return self.record.checkpoint if self.record else None

    @property
    def went_wrong(self) -> bool:
        if self.state is None:
            return True
        return self.record.outcome in ("failed", "timed-out") if self.record else self.state == "faulted"
