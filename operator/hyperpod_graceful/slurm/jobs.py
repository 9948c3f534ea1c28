"""A Slurm job as `status` knows it: its journal, and what Slurm says while it remembers the job."""

import os
from dataclasses import dataclass

from hyperpod_graceful.model.errors import CommandError, InputError
from hyperpod_graceful.model.values import quoted
from hyperpod_graceful.slurm import journals
from hyperpod_graceful_patch.platforms.slurm import journal
from hyperpod_graceful_patch.platforms.slurm.control import Control, Job
from hyperpod_graceful_patch.platforms.slurm.history import History, JobStart
from hyperpod_graceful_patch.protocol.records import Checkpoint, Failure

MOST_LISTED = 200
_SLURMS_WORDS = {
    "CANCELLED": "cancelled",
    "COMPLETED": "completed",
    "FAILED": "failed",
    "TIMEOUT": "timed-out",
}


@dataclass(frozen=True)
class SlurmJob:
    id: str
    history: History
    path: str | None = None
    live: Job | None = None

    @property
    def name(self) -> str:
        return self.history.run.name if self.history.run else self.live.name if self.live else ""

    @property
    def verdict(self) -> str:
        latest, state = self.latest, self.live.state if self.live else None
        if state == "PENDING":
            return "pending"
        if self.live and self.live.is_running:
            return "running"
        outcome = latest.end.outcome if latest and latest.end else "unknown"
        if state and state != "COMPLETING" and outcome in ("requeued", "unknown"):
            return _SLURMS_WORDS.get(state, "interrupted")  # It has ended with no keeper there to say so.
        return outcome

    @property
    def latest(self) -> JobStart | None:
        return self.history.starts[-1] if self.history.starts else None

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        return next(
            (each.checkpoints[-1] for each in reversed(self.history.starts) if each.checkpoints), None
        )

    @property
    def first_failure(self) -> Failure | None:
        steps = (step for start in self.history.starts for step in start.steps if step.outcome == "failed")
        return next((step.failure for step in steps if step.failure), None)


def look_up(name: str | None) -> list[SlurmJob]:
    """One job, the elements of an array, or with None the user's latest jobs."""
    control = Control(os.environ)
    if name is not None and journals.is_path(name):
        history = _read(name)
        if not history.run:
            raise InputError(f"{name} is not the journal of a job")
        return [_job(history.run.job, name, history, control.job(history.run.job))]
    if name is not None and not journals.JOB_ID.fullmatch(name):
        raise InputError(f"{quoted(name)} is neither a Slurm job's id, such as 123 or 123_4, nor a journal")
    paths = journals.find(name)
    if name is not None and not paths and (live := control.job(name)):
        paths = journals.find(name, os.path.dirname(live.log), live.folder)
        if not paths:
            return [SlurmJob(name, History(), live=live)]
    if name is not None and not paths:
        raise CommandError(
            f"Slurm does not know job {name}, and we find no {journal.file_name(name)}; "
            "run this in the folder of the job's log, or give that file's path"
        )
    chosen = list(paths.items())[0 if name else -MOST_LISTED :]
    histories = {job: _read(path) for job, path in chosen}
    # In a list, a job that has ended for good costs the controller no question.
    asked = {job for job, each in histories.items() if len(chosen) == 1 or not each.final_end}
    return [
        _job(job, path, histories[job], control.job(job) if job in asked else None) for job, path in chosen
    ]


def _job(job: str, path: str, history: History, live: Job | None) -> SlurmJob:
    is_other = live and history.run and history.run.name not in ("", live.name) and history.final_end
    return SlurmJob(job, history, path, None if is_other else live)  # Slurm uses an id again in time.


def _read(path: str) -> History:
    try:
        return History.of(journal.entries(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
