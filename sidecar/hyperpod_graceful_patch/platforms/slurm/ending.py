"""Decides why a start of a job has ended, and whether the job is to come back."""

from dataclasses import dataclass

from ...core.worker import INTERRUPTED_CODE
from .control import Job

TIME_LIMIT, PREEMPTION, REQUEUE, CANCEL = "the time limit", "a preemption", "a requeue", "scancel"
LOST_NODE = "a lost node"
MOST_IDLE_REQUEUES = 3


@dataclass(frozen=True)
class Ending:
    outcome: str
    exit: int
    detail: str
    cause: str | None = None
    needs_requeue: bool = False  # We must ask for it.


def slurms_cause(job: Job | None, restarts: int) -> str | None:
    """Why Slurm is ending the start that has this number, if it is."""
    if job is None:
        return None
    if job.restarts > restarts:
        return REQUEUE
    if job.is_preempted:
        return PREEMPTION
    if job.is_running:
        return None
    if job.state == "TIMEOUT" or job.reason == "TimeLimit":
        return TIME_LIMIT
    return CANCEL if job.reason == "None" else f"Slurm ({job.reason})"


def decide(
    code: int, stop: str | None, job: Job | None, restarts: int, idle_requeues: int, most_requeues: int
) -> Ending:
    """`stop` is why we stopped the script, if we did. `most_requeues` is that of `Control`."""
    cause = slurms_cause(job, restarts) or stop
    job = job or Job()
    if code == 0:
        return Ending("completed", 0, "the script finished")
    if cause is None:
        return Ending("failed", code, f"the script exited with code {code}")

    def ending(outcome: str, then: str, needs_requeue: bool = False) -> Ending:
        return Ending(outcome, INTERRUPTED_CODE, f"stopped by {cause}; {then}", cause, needs_requeue)

    if cause == REQUEUE:
        return ending("requeued", "Slurm starts the job again")
    if cause not in (TIME_LIMIT, PREEMPTION, LOST_NODE) or (cause == PREEMPTION and not job.is_running):
        return ending("cancelled" if cause == CANCEL else "interrupted", "the job is not requeued")
    if not (job.may_requeue and job.batch_flag):
        return ending("interrupted", "this job may not be requeued")
    if cause == PREEMPTION:
        # Slurm requeues a job that exits in its grace time, but holds it after so many times. Once we have
        # requeued it ourselves, Slurm runs it again after its end, so one of those times is kept for that.
        return ending("requeued", "Slurm starts the job again", job.batch_flag + 1 >= most_requeues)
    if idle_requeues >= MOST_IDLE_REQUEUES:
        return ending("stalled", f"it was requeued {idle_requeues} times with no new step saved, so it ends")
    return ending("requeued", "the job is requeued", needs_requeue=True)
