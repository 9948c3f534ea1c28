"""Merges what each pod says of an attempt into one account of it. Does no I/O."""

import math
from collections.abc import Mapping
from dataclasses import replace

from hyperpod_graceful.model import failures
from hyperpod_graceful.model.endings import UNKNOWN
from hyperpod_graceful.model.reports import SKEW_SECONDS, Attempt, FirstFailure, Report
from hyperpod_graceful_patch.protocol.records import (
    INEXACT,
    RANK_LOST,
    TIMED_SAVE_FAILED,
    AttemptReport,
    Incident,
)

_START_SECONDS = 60.0  # for the training operator to start an attempt on all of its pods
_SEVERITY = (None, UNKNOWN, "completed", "interrupted", "timed-out", "failed")


def merge(report: Report, reported: AttemptReport, nodes: Mapping[str, str]) -> Report:
    """Adds one pod's view of an attempt to the report. Adding the same view again changes nothing."""
    attempts = list(report.attempts)
    same = [attempt for attempt in attempts if _is_same(attempt, reported)]
    if same:
        attempt = min(same, key=lambda attempt: abs(attempt.began - reported.began))
        attempts.remove(attempt)
    elif report.dropped.attempts and reported.began < attempts[1].began:
        return report  # this attempt was counted earlier, and has since been dropped
    else:
        attempt = Attempt(0, reported.key, reported.nodes, reported.began)
    attempts.append(_merged(attempt, reported, failures.with_node(reported.failure, nodes)))
    attempts.sort(key=lambda attempt: attempt.began)

    # The numbers skip the dropped attempts, which came just after the first. An attempt that no pod has
    # reported as ended is closed when the next one begins.
    for index, each in enumerate(attempts):
        each = replace(each, number=index + 1 + (report.dropped.attempts if index else 0))
        attempts[index] = closed(each, attempts[index + 1].began) if index + 1 < len(attempts) else each
    return replace(report, attempts=tuple(attempts), attempt_count=len(attempts) + report.dropped.attempts)


def closed(attempt: Attempt, at: float) -> Attempt:
    return attempt if attempt.outcome else replace(attempt, ended=at, outcome=UNKNOWN)


def _is_same(attempt: Attempt, reported: AttemptReport) -> bool:
    """A key is used again after a suspension or a resize, so the times have to fit as well."""
    apart = abs(attempt.began - reported.began)
    overlap = reported.began < (attempt.ended or math.inf) and attempt.began < (reported.ended or math.inf)
    return attempt.key == reported.key and (apart <= SKEW_SECONDS or (overlap and apart <= _START_SECONDS))


def _merged(attempt: Attempt, reported: AttemptReport, failure: FirstFailure | None) -> Attempt:
    preempted = attempt.preempted or reported.preempted
    first = failures.first_of(attempt.failure, failure)
    ended, outcome, detail = attempt.ended, attempt.outcome, attempt.detail
    if reported.outcome in _SEVERITY[2:] and reported.ended is not None:
        ended = max(reported.ended, ended or 0) if outcome != UNKNOWN else reported.ended
        holds_cause = first is failure and first is not None and reported.outcome == outcome
        if holds_cause or _SEVERITY.index(reported.outcome) > _SEVERITY.index(outcome):
            outcome, detail = reported.outcome, reported.detail
    if preempted and failures.only_lost_a_peer(first):
        # A rank that only lost a terminated pod has not failed, though its own pod may not know that.
        first = None
        if outcome == "failed":
            outcome, detail = "interrupted", "a pod was terminated, and ranks on others lost it"
    drained = [checkpoint for checkpoint in reported.checkpoints if checkpoint.reason == "drain"]
    checks = filter(None, (attempt.resume_check, reported.resume_check))
    return replace(
        attempt,
        ended=ended,
        outcome=outcome,
        detail=detail,
        failure=first,
        preempted=preempted,
        resumed_step=reported.resumed_step if attempt.resumed_step is None else attempt.resumed_step,
        checkpoint=attempt.checkpoint or (drained[-1] if drained else None),
        resume_check=max(checks, key=lambda each: each.startswith(INEXACT), default=None),
        fresh_loops=tuple(dict.fromkeys((*attempt.fresh_loops, *reported.fresh_loops))),
        incidents=_distinct((*attempt.incidents, *reported.incidents)),
        saving_seconds=max(attempt.saving_seconds, reported.saving_seconds),
        unsaved_since=_unsaved_since(attempt, reported),
    )


def _distinct(incidents: tuple[Incident, ...]) -> tuple[Incident, ...]:
    """A full disk fails every timed save, and each pod may tell of a loss in its own words."""
    first = {each.kind: each for each in reversed(incidents) if each.kind in (TIMED_SAVE_FAILED, RANK_LOST)}
    return tuple(dict.fromkeys(each for each in incidents if first.get(each.kind, each) == each))


def _unsaved_since(attempt: Attempt, reported: AttemptReport) -> float | None:
    """Work counts as unsaved from the attempt's start only if its loop has looked for a checkpoint,
    because that shows that we would see its saves."""
    times = [attempt.unsaved_since, *(each.at for each in reported.checkpoints)]
    if reported.resumed_step is not None or reported.fresh_loops:
        times.append(attempt.began)
    return max((each for each in times if each is not None), default=None)
