"""Keeps a report small, says what that drops, and takes log text out of it. Does no I/O."""

import dataclasses
import json
import re
from dataclasses import replace
from typing import Any, TypeVar

from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.reports import Report, report_body
from hyperpod_graceful_patch.protocol.records import CHECKED, INEXACT, UNCHECKED, AttemptReport, Failure

T = TypeVar("T")

MOST_BYTES = 200_000
_MOST_ENDINGS = 400
_MOST_ENTRIES = 20  # of each other list, such as attempts or a failure's lines
_MOST_IDS = 4000
_LONGEST_TEXT = 400
_SEE_THE_LOG = "see the training container's log"
_STAY_TIMED_OUT = re.compile(r"no replacement came within [0-9.]+s")  # This detail quotes nothing.


def clipped(value: T) -> T:
    """A copy of what a pod reported, with each text and each list cut to the report's limits."""
    cut: Any = value
    if isinstance(value, str):
        cut = value if len(value) <= _LONGEST_TEXT else value[: _LONGEST_TEXT - 3] + "..."
    elif isinstance(value, tuple):
        cut = tuple(map(clipped, value[-_MOST_ENTRIES:]))
    elif dataclasses.is_dataclass(value):
        cut = replace(
            cut, **{each.name: clipped(getattr(value, each.name)) for each in dataclasses.fields(value)}
        )
    result: T = cut
    return result


def attempt_without_log_text(attempt: AttemptReport) -> AttemptReport:
    """A detail, a check or an incident can quote the script's exceptions, so our own words replace them."""
    failure = _failure_without_log_text(attempt.failure)
    check = attempt.resume_check
    verdict = INEXACT if (check or "").startswith(INEXACT) else UNCHECKED
    return replace(
        attempt,
        failure=failure,
        detail=failure.summary if failure else "",
        resume_check=check if check in (None, CHECKED) else f"{verdict}: {_SEE_THE_LOG}",
        incidents=tuple(replace(each, text=f"{each.kind}; {_SEE_THE_LOG}") for each in attempt.incidents),
    )


def ending_without_log_text(ending: Ending) -> Ending:
    if ending.failure:
        return replace(ending, failure=_failure_without_log_text(ending.failure))  # We wrote its detail.
    report = ending.report and attempt_without_log_text(ending.report)
    detail = ending.detail if _STAY_TIMED_OUT.fullmatch(ending.detail) else report.detail if report else ""
    return replace(ending, report=report, detail=detail)


def within_counts(report: Report, endings: int = _MOST_ENDINGS, entries: int = _MOST_ENTRIES) -> Report:
    """Keeps the first attempt and the latest of everything. Bad endings are dropped last."""
    surplus = sorted(report.endings, key=lambda ending: (ending.is_bad, ending.at))[: -endings or None]
    ids = dict.fromkeys(ending.id for ending in surplus)
    dropped_ids = (*report.dropped_ids, *ids)
    attempts = tuple(
        replace(each, incidents=each.incidents[:entries], fresh_loops=each.fresh_loops[:entries])
        for each in report.attempts[:1] + report.attempts[1:][1 - entries :]
    )
    checkpoints, gaps, before = report.checkpoints[-entries:], report.gaps[-entries:], report.dropped
    return replace(
        report,
        attempts=attempts,
        checkpoints=checkpoints,
        loop_checkpoints=report.loop_checkpoints[-entries:],
        gaps=gaps,
        saves=report.saves[-entries:],
        endings=tuple(ending for ending in report.endings if ending.id not in ids),
        dropped_ids=dropped_ids[-_MOST_IDS:],
        counted_until=report.updated if len(dropped_ids) > _MOST_IDS else report.counted_until,
        dropped=replace(
            before,
            attempts=before.attempts + len(report.attempts) - len(attempts),
            checkpoints=before.checkpoints + len(report.checkpoints) - len(checkpoints),
            endings=before.endings + len(ids),
            gaps=before.gaps + len(report.gaps) - len(gaps),
        ),
    )


def within_bytes(report: Report) -> Report:
    for endings, entries in ((300, 20), (200, 20), (100, 20), (50, 10), (10, 4), (0, 2)):
        if _size(report) <= MOST_BYTES:
            return report
        report = within_counts(report, endings, entries)
    if _size(report) <= MOST_BYTES:
        return report
    # A report is still too large here only if nearly every character in it needs a JSON escape.
    attempts = tuple(
        replace(each, failure=each.failure and replace(each.failure, lines=())) for each in report.attempts
    )
    first = report.first_failure and replace(report.first_failure, lines=report.first_failure.lines[-5:])
    protection = report.protection and replace(report.protection, warnings=report.protection.warnings[:3])
    return replace(report, attempts=attempts, first_failure=first, protection=protection)


def _size(report: Report) -> int:
    return len(json.dumps(report_body(report), separators=(",", ":")))


def _failure_without_log_text(failure: Failure | None) -> Failure | None:
    return failure and replace(failure, message=failure.summary, lines=())
