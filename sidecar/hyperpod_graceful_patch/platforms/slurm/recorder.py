"""Turns what the tasks of a step say into the journal's lines."""

import math
import time
from collections.abc import Iterable

from ...protocol import journal
from ...protocol.records import RANK_LOST, AttemptReport, OutcomeRecord

_WORST_FIRST = ("failed", "timed-out", "interrupted", "completed")


def news(before: AttemptReport | None, now: AttemptReport) -> list[journal.Entry]:
    at = time.time()
    if before is None or before.began != now.began:
        before = AttemptReport(now.key, now.number, now.nodes, now.node_rank, now.began)
    found: list[journal.Entry] = []
    if now.resumed_step is not None and now.resumed_step != before.resumed_step:
        found.append(journal.Resumed(at, now.resumed_step))
    if now.resume_check and now.resume_check != before.resume_check:
        found.append(journal.Verdict(at, now.resume_check))
    found += [journal.Saved(each) for each in now.checkpoints if each not in before.checkpoints]
    found += [
        journal.Warned(at, each.kind, each.text) for each in now.incidents if each not in before.incidents
    ]
    return found


def of_loss(attempt: AttemptReport) -> AttemptReport | None:
    """What the other nodes add to node rank 0's account, since that node may be the one that was lost."""
    if not (incidents := tuple(each for each in attempt.incidents if each.kind == RANK_LOST)):
        return None
    saved = tuple(each for each in attempt.checkpoints[-1:] if each.reason == "failure")
    known = attempt.key, attempt.number, attempt.nodes, attempt.node_rank, attempt.began
    return AttemptReport(*known, checkpoints=saved, incidents=incidents)


def step_end(step: str, records: Iterable[OutcomeRecord]) -> journal.StepEnd | None:
    """The record that explains the step: of failed tasks, the one that knows of the first failure."""

    def order(record: OutcomeRecord) -> tuple[object, ...]:
        failure = record.report.failure if record.report else None
        when = (failure.is_secondary, failure.elapsed) if failure else (True, math.inf)
        is_own = bool(failure and not record.detail.partition(":")[0].endswith("failed first"))
        return _WORST_FIRST.index(record.outcome), when, not is_own, not record.checkpoint

    trained = [each for each in records if each.report and each.outcome in _WORST_FIRST]
    if not (record := min(trained, key=order, default=None)):
        return None
    failure = record.report.failure if record.report else None
    return journal.StepEnd(time.time(), step, record.outcome, record.exit or 0, record.detail, failure)
