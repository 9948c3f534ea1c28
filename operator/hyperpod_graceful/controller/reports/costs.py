"""What a job's attempts have lost, and what their saves have taken. Does no I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace

from hyperpod_graceful.model.endings import UNKNOWN
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.model.reports import Attempt, Costs, Report


def with_costs(before: Report, report: Report, pods: Sequence[Pod], training_at: float | None) -> Report:
    """Moves the sums by what `report` adds to `before`. `training_at` is now, if a pod has said it trains."""
    gpus = sorted((pod.holds_gpus for pod in pods), reverse=True)
    attempts = []
    for attempt in report.attempts:
        if not (attempt.outcome and attempt.gpus):  # Spares hold GPUs too, but lose no work.
            attempt = replace(attempt, gpus=max(attempt.gpus, sum(gpus[: attempt.nodes])))
        if not attempt.outcome:
            attempt = replace(attempt, last_seen=training_at or attempt.last_seen)
        attempts.append(replace(attempt, lost_seconds=_lost_seconds(attempt)))
    parts = zip(astuple(report.costs), _sums(before.attempts), _sums(attempts), strict=True)
    costs = Costs(*(round(total - was + now, 3) for total, was, now in parts))
    return replace(report, attempts=tuple(attempts), costs=costs)


def _lost_seconds(attempt: Attempt) -> float | None:
    if attempt.ended is None:
        return None
    if attempt.outcome == "completed" or attempt.checkpoint:
        return 0
    if attempt.unsaved_since is None:
        return None
    # A node that vanishes leaves no record, and the wait for its replacement is not lost work.
    until = min(attempt.ended, attempt.last_seen or 0) if attempt.outcome == UNKNOWN else attempt.ended
    return round(max(until - attempt.unsaved_since, 0), 3)


def _sums(attempts: Iterable[Attempt]) -> list[float]:
    """In the order of the fields of Costs."""
    rows = [(each.lost_seconds or 0, each.saving_seconds, each.gpus) for each in attempts]
    return [
        sum(lost for lost, _, _ in rows),
        sum(lost * gpus for lost, _, gpus in rows),
        sum(saving for _, saving, _ in rows),
        sum(saving * gpus for _, saving, gpus in rows),
    ]
