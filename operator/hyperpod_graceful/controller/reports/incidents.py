"""Finds the checkpoints that a run has lost, and words the Event of each incident. Does no I/O."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hyperpod_graceful.model.reports import Attempt, Report
from hyperpod_graceful_patch.protocol.records import INEXACT, Checkpoint, Incident

CHECKPOINT_LOST = "checkpoint-lost"


def with_lost_checkpoints(report: Report, of_earlier_jobs: Sequence[Checkpoint]) -> Report:
    """Adds an incident to each attempt in which a loop that had saved before found no checkpoint."""
    saved = sorted([*of_earlier_jobs, *report.loop_checkpoints, *report.checkpoints], key=lambda c: c.at)
    told = {incident for attempt in report.attempts for incident in attempt.incidents}
    attempts = []
    for attempt in report.attempts:
        last = {each.loop: each for each in saved if each.at < attempt.began}
        lost = [_lost(last[loop]) for loop in attempt.fresh_loops if loop in last]
        # An attempt is judged once, because the checkpoints from before it are dropped as it goes on.
        if lost and not any(each.kind == CHECKPOINT_LOST for each in attempt.incidents):
            attempt = replace(attempt, incidents=(*(x for x in lost if x not in told), *attempt.incidents))
            told.update(lost)
        attempts.append(attempt)
    latest = {each.loop: each for each in saved if each.loop}
    by_age = tuple(sorted(latest.values(), key=lambda each: each.at))
    return replace(report, attempts=tuple(attempts), loop_checkpoints=by_age)


def added(before: Report, after: Report) -> Iterator[tuple[Attempt, Incident]]:
    known = {(attempt.began, incident) for attempt in before.attempts for incident in attempt.incidents}
    for attempt in after.attempts:
        yield from ((attempt, each) for each in attempt.incidents if (attempt.began, each) not in known)


def resumes(before: Report, after: Report) -> Iterator[str]:
    """The verdict of each resume that has had one since. An inexact one is an incident."""
    known = {attempt.began for attempt in before.attempts if attempt.resume_check}
    for attempt in after.attempts:
        check = attempt.resume_check
        if (
            check
            and attempt.resumed_step is not None
            and attempt.began not in known
            and not check.startswith(INEXACT)
        ):
            yield f"attempt {attempt.number} resumed step {attempt.resumed_step}, {check}"


def event_reason(incident: Incident) -> str:
    """Such as CheckpointPassedBy. The kind comes from the pod, which may be newer than the operator."""
    return "".join(word.title() for word in re.findall("[A-Za-z0-9]+", incident.kind))[:64] or "Incident"


def _lost(last: Checkpoint) -> Incident:
    text = (
        "the start found no checkpoint of its run, so the work up to the last one is lost: step "
        f"{last.step}, {last.path}. See that the folder is on a shared volume, and that nothing empties it"
    )
    return Incident(CHECKPOINT_LOST, text)
