"""What the terminations of a rehearsal say about the job."""

import math
from dataclasses import dataclass

from hyperpod_graceful.model.names import PREFIX
from hyperpod_graceful.rehearsal.termination import Termination

_LEAST_TIMEOUT = 10


@dataclass(frozen=True)
class Restart:
    """What followed an eviction."""

    termination: Termination
    took_step: bool
    others_stayed: bool = True  # none of the pods that were not evicted had exited when the replacement came


def summary(termination: Termination) -> list[str]:
    record = termination.record
    if termination.state is None:
        return [early_exit(termination)]
    outcome = record.outcome if record else "none (a stock job reports none)"
    lines = [f"outcome: {outcome}", f"exit code: {termination.code}"]
    lines.append(f"time from SIGTERM to exit: {termination.seconds:.1f}s")
    fits = max(_LEAST_TIMEOUT, math.ceil(2 * termination.seconds / 5) * 5)
    if termination.saved:
        lines.append(f"saved: step {termination.saved.step}, in {termination.saved.path}")
    if termination.state != "running":
        lines.append(
            f"the job had already {termination.state}; to time a checkpoint, terminate it sooner with --after"
        )
    elif record and record.outcome == "timed-out":
        lines.append(f"the drain-timeout was too short to measure one: try --drain-timeout {2 * fits}s")
    elif loss := _loss(termination):
        lines.append(f"NOTHING WAS SAVED: {loss}")
    else:
        lines.append(f'{PREFIX}drain-timeout: "{fits}s" would fit at least twice over')
    return lines


def early_exit(termination: Termination) -> str:
    return (
        f"the command exited with {termination.code} before it was terminated; its output above may say why"
    )


def steps_lost(first: Termination, restart: Restart | None) -> tuple[int | None, str]:
    """The count, or None if it cannot be known, and the reason."""
    if first.went_wrong:
        return None, "the job did not end cleanly"
    if first.state != "running" or (first.record and first.record.outcome == "completed"):
        return None, "the job ended before it could be interrupted; for a short one, try --compare"
    if first.saved is None or restart is None:
        if _loss(first):
            return None, "nothing was saved, so all since the script's own last checkpoint"
        return None, "steps are counted only with --checkpoint auto, in a loop that it can save"
    step, second = first.saved.step, restart.termination
    but = f"step {step} was saved, but"
    if not restart.others_stayed:
        return None, f"{but} a node that was not evicted has exited too; see its output"
    if second.went_wrong or second.report is None:
        return None, f"{but} the second start did not go well: {what_happened(second)}"
    resumed = second.report.resumed_step
    if resumed is None:
        return step, f"{but} the second start did not resume from it"
    if resumed > step:
        return None, f"{but} the second start resumed from step {resumed}"
    if not restart.took_step:
        return None, f"{but} the run that resumed from step {resumed} ended without taking a step"
    return step - resumed, f"stopped after step {step}, resumed from step {resumed}"


def what_happened(termination: Termination) -> str:
    record = termination.record
    return f"{record.outcome}, {record.detail}" if record else f"the command exited with {termination.code}"


def _loss(termination: Termination) -> str | None:
    """Why an interrupted job is known to have saved nothing."""
    record = termination.record
    if record is None or record.outcome != "interrupted" or record.checkpoint:
        return None
    if record.handled is False:
        return "the ranks died of the signal. For Transformers or Lightning, try --checkpoint auto"
    _, found, why = record.detail.partition("nothing was saved: ")
    return why if found else None
