"""Merges what each pod says of an attempt into one account of it, with its first failure. Does no I/O."""

import math
from collections.abc import Mapping
from dataclasses import replace

from hyperpod_graceful.model.endings import UNKNOWN
from hyperpod_graceful.model.reports import Attempt, FirstFailure, Report
from hyperpod_graceful_patch.protocol import AttemptReport, Failure

SKEW_SECONDS = 5.0  # between nodes' clocks
_START_SECONDS = 60.0  # for the training operator to start an attempt on all of its pods
_SEVERITY = (None, UNKNOWN, "completed", "interrupted", "timed-out", "failed")


def merge(report: Report, heard: AttemptReport, nodes: Mapping[str, str]) -> Report:
    """Merging the same words again changes nothing."""
    attempts = list(report.attempts)
    same = [attempt for attempt in attempts if _is_same(attempt, heard)]
    if same:
        attempt = min(same, key=lambda attempt: abs(attempt.began - heard.began))
        attempts.remove(attempt)
    elif report.dropped.attempts and heard.began < attempts[1].began:
        return report  # it was counted, and then dropped
    else:
        attempt = Attempt(0, heard.key, heard.nodes, heard.began)
    attempts.append(_merged(attempt, heard, located(heard.failure, nodes)))
    attempts.sort(key=lambda attempt: attempt.began)

    # Attempts are dropped from just after the first, and one that has a successor has ended.
    for index, each in enumerate(attempts):
        each = replace(each, number=index + 1 + (report.dropped.attempts if index else 0))
        attempts[index] = closed(each, attempts[index + 1].began) if index + 1 < len(attempts) else each
    return replace(report, attempts=tuple(attempts), attempt_count=len(attempts) + report.dropped.attempts)


def closed(attempt: Attempt, at: float) -> Attempt:
    return attempt if attempt.outcome else replace(attempt, ended=at, outcome=UNKNOWN)


def located(failure: Failure | None, nodes: Mapping[str, str]) -> FirstFailure | None:
    return FirstFailure(**vars(failure), node=nodes.get(failure.pod) or None) if failure else None


def choose_first_failure(report: Report, of_containers: list[FirstFailure]) -> Report:
    """`of_containers` are the failures of containers that left no record, such as an OOM kill of the
    whole container. Each belongs to the attempt that ran then, which a pod may report only later."""
    earlier = report.first_failure
    unplaced = [earlier] if earlier and earlier.rank is None and not earlier.elapsed else []
    attempts, outside = list(report.attempts), []
    for failure in sorted([*unplaced, *of_containers], key=lambda failure: failure.at):
        during = [index for index, attempt in enumerate(attempts) if _ran_during(attempt, failure)]
        if during:
            attempts[during[-1]] = _with_container_failure(attempts[during[-1]], failure)
        else:
            outside.append(failure)

    failed = next((attempt for attempt in reversed(attempts) if attempt.failure), None)
    since = failed.began if failed else -math.inf
    # Of a crash loop, the first crash since the latest attempt counts.
    later = [failure for failure in outside if failure.at > since]
    recent = [failure for failure in later if not attempts or failure.at > attempts[-1].began]
    first = (recent or later)[0] if later else failed.failure if failed else None
    if first is None and report.dropped.attempts:
        first = earlier  # its attempt may have been dropped
    return replace(report, attempts=tuple(attempts), first_failure=first)


def _is_same(attempt: Attempt, heard: AttemptReport) -> bool:
    """A key is used again after a suspension or a resize, so the times have to fit as well."""
    apart = abs(attempt.began - heard.began)
    overlap = heard.began < (attempt.ended or math.inf) and attempt.began < (heard.ended or math.inf)
    return attempt.key == heard.key and (apart <= SKEW_SECONDS or (overlap and apart <= _START_SECONDS))


def _merged(attempt: Attempt, heard: AttemptReport, failure: FirstFailure | None) -> Attempt:
    preempted = attempt.preempted or heard.preempted
    first = _first(attempt.failure, failure)
    ended, outcome, detail = attempt.ended, attempt.outcome, attempt.detail
    if heard.outcome in _SEVERITY[2:] and heard.ended is not None:
        ended = max(heard.ended, ended or 0) if outcome != UNKNOWN else heard.ended
        holds_cause = first is failure and first is not None and heard.outcome == outcome
        if holds_cause or _SEVERITY.index(heard.outcome) > _SEVERITY.index(outcome):
            outcome, detail = heard.outcome, heard.detail
    if preempted and first and first.effect and first.kind != "deadline":
        # A rank that only lost a terminated pod has not failed, though its own pod may not know that.
        first = None
        if outcome == "failed":
            outcome, detail = "interrupted", "a pod was terminated, and ranks on others lost it"
    drained = [checkpoint for checkpoint in heard.checkpoints if checkpoint.reason == "drain"]
    return replace(
        attempt,
        ended=ended,
        outcome=outcome,
        detail=detail,
        failure=first,
        preempted=preempted,
        resumed_step=heard.resumed_step if attempt.resumed_step is None else attempt.resumed_step,
        checkpoint=attempt.checkpoint or (drained[-1] if drained else None),
        resume_check=attempt.resume_check or heard.resume_check,
        fresh_loops=tuple(dict.fromkeys((*attempt.fresh_loops, *heard.fresh_loops))),
        incidents=tuple(dict.fromkeys((*attempt.incidents, *heard.incidents))),
    )


def _first(known: FirstFailure | None, new: FirstFailure | None) -> FirstFailure | None:
    """Causes come before effects. `elapsed` orders the rest, since nodes' clocks may differ."""
    if known and new and (known.pod, known.rank, known.kind) == (new.pod, new.rank, new.kind):
        return new if len(new.lines) > len(known.lines) else known  # a record may have had to cut them
    return min(filter(None, (known, new)), key=lambda each: (each.effect, each.elapsed), default=None)


def _ran_during(attempt: Attempt, failure: Failure) -> bool:
    in_time = attempt.began - 1 <= failure.at <= (attempt.ended or math.inf) + SKEW_SECONDS
    return in_time and failure.kind != "command"


def _with_container_failure(attempt: Attempt, failure: FirstFailure) -> Attempt:
    failure = replace(failure, elapsed=max(failure.at - attempt.began, 0.001))
    if attempt.outcome == "completed" or _first(attempt.failure, failure) is not failure:
        return attempt
    ended = attempt.ended or max(failure.at, attempt.began)
    return replace(attempt, failure=failure, ended=ended, outcome="failed", detail=failure.summary)
