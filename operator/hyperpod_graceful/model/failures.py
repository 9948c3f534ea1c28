"""Works out a job's first failure, which is the cause among all that its pods reported. Does no I/O."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.reports import SKEW_SECONDS, Attempt, FirstFailure, Report
from hyperpod_graceful_patch.core import failures as in_pod
from hyperpod_graceful_patch.protocol.records import Failure


def with_node(failure: Failure | None, nodes: Mapping[str, str]) -> FirstFailure | None:
    return FirstFailure(**vars(failure), node=nodes.get(failure.pod) or None) if failure else None


def first_of(known: FirstFailure | None, new: FirstFailure | None) -> FirstFailure | None:
    """Orders two pods' failures as a pod orders those of its ranks."""
    if known and new and (known.pod, known.rank, known.kind) == (new.pod, new.rank, new.kind):
        return new if len(new.lines) > len(known.lines) else known  # an outcome record may have cut its lines
    return known if in_pod.first(known, new) is known else new


def only_lost_a_peer(failure: Failure | None) -> bool:
    """Whether the failure is explained away if its attempt turns out to have been preempted."""
    return failure is not None and failure.is_secondary and failure.kind != "deadline"


def of_terminated_pod(failure: Failure | None) -> Failure | None:
    """The stock agent exits 1 whenever it is terminated, so a plain exit is no failure of the training."""
    return None if failure and failure.kind == "exit" else failure


def with_first_failure(report: Report, endings: Iterable[Ending], nodes: Mapping[str, str]) -> Report:
    """Chooses the job's first failure, from its attempts and from containers that left no outcome record.

    Such a container's failure, an OOM kill for example, belongs to the attempt that was running at the time.
    A pod may report that attempt only later, so a failure that has none yet is placed again at each call.
    """
    earlier = report.first_failure
    unplaced = [earlier] if earlier and earlier.rank is None and not earlier.elapsed else []
    unplaced += filter(None, (with_node(ending.failure, nodes) for ending in endings))
    attempts, outside = list(report.attempts), []
    for failure in sorted(unplaced, key=lambda failure: failure.at):
        during = [index for index, attempt in enumerate(attempts) if _ran_during(attempt, failure)]
        if during:
            attempts[during[-1]] = _with_container_failure(attempts[during[-1]], failure)
        else:
            outside.append(failure)

    failed = next((attempt for attempt in reversed(attempts) if attempt.failure), None)
    since = failed.began if failed else -math.inf
    # In a crash loop, the first crash since the latest attempt is the one to show.
    later = [failure for failure in outside if failure.at > since]
    recent = [failure for failure in later if not attempts or failure.at > attempts[-1].began]
    first = (recent or later)[0] if later else failed.failure if failed else None
    if first is None and report.dropped.attempts:
        first = earlier  # its attempt may have been dropped from the report
    return replace(report, attempts=tuple(attempts), first_failure=first)


def first_without_report(endings: Iterable[Ending]) -> FirstFailure | None:
    """Events tell only which pod was the first to end badly, and that pod may not hold the cause."""
    bad = (FirstFailure("exit", e.outcome, e.detail, e.pod, e.at, elapsed=0) for e in endings if e.is_bad)
    return next(bad, None)


def _ran_during(attempt: Attempt, failure: Failure) -> bool:
    in_time = attempt.began - 1 <= failure.at <= (attempt.ended or math.inf) + SKEW_SECONDS
    return in_time and failure.kind != "command"


def _with_container_failure(attempt: Attempt, failure: FirstFailure) -> Attempt:
    failure = replace(failure, elapsed=max(failure.at - attempt.began, 0.001))
    if attempt.outcome == "completed" or first_of(attempt.failure, failure) is not failure:
        return attempt
    ended = attempt.ended or max(failure.at, attempt.began)
    return replace(attempt, failure=failure, ended=ended, outcome="failed", detail=failure.summary)
