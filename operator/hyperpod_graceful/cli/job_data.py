"""A job as `-o json` and `-o yaml` show it. These keys are promised, so none comes from a stored format."""

from dataclasses import asdict
from datetime import datetime, timezone

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.reports import Attempt, Costs, FirstFailure, report_name
from hyperpod_graceful.status.pod_rows import Row
from hyperpod_graceful.status.records import JobRecords
from hyperpod_graceful_patch.protocol.records import Checkpoint


def overview(records: JobRecords) -> Json:
    """What a list of jobs shows of each."""
    report = records.report
    return {
        "job": records.name,
        "kind": records.kind,
        "namespace": records.namespace,
        "exists": records.exists,
        "verdict": records.verdict,
        "report": report and report_name(report),
        "created": _time(records.created),
        "finished": _time(report.finished) if report else None,
        "protected": report.protection.protected if report and report.protection else None,
        "attemptCount": report and report.attempt_count,
        "lastCheckpoint": checkpoint(records.last_checkpoint),
        "firstFailure": _failure(records.first_failure),
    }


def details(records: JobRecords, rows: list[Row]) -> Json:
    report = records.report
    return {
        **overview(records),
        "attempts": [_attempt(attempt) for attempt in report.attempts] if report else [],
        "settings": [asdict(setting) for setting in report.settings] if report else [],
        "costs": _costs(report.costs) if report else None,
        "pods": [vars(row) for row in rows],
        "warnings": records.warnings,
        "suggestions": records.suggestions,
    }


def checkpoint(saved: Checkpoint | None) -> Json | None:
    if not saved:
        return None
    return {"step": saved.step, "path": saved.path, "seconds": saved.seconds, "at": _time(saved.at)}


def _attempt(attempt: Attempt) -> Json:
    return {
        "number": attempt.number,
        "nodes": attempt.nodes,
        "began": _time(attempt.began),
        "ended": _time(attempt.ended),
        "outcome": attempt.outcome,
        "detail": attempt.detail,
        "preempted": attempt.preempted,
        "resumedStep": attempt.resumed_step,
        "resumeCheck": attempt.resume_check,
        "lostSeconds": attempt.lost_seconds,
        "savingSeconds": attempt.saving_seconds,
        "incidents": [{"kind": each.kind, "text": each.text} for each in attempt.incidents],
        "checkpoint": checkpoint(attempt.checkpoint),
        "firstFailure": _failure(attempt.failure),
    }


def _costs(costs: Costs) -> Json:
    return {
        "lostSeconds": costs.lost_seconds,
        "lostGpuSeconds": costs.lost_gpu_seconds,
        "savingSeconds": costs.saving_seconds,
        "savingGpuSeconds": costs.saving_gpu_seconds,
    }


def _failure(failure: FirstFailure | None) -> Json | None:
    if not failure:
        return None
    return {
        "kind": failure.kind,
        "rank": failure.rank,
        "pod": failure.pod,
        "node": failure.node,
        "at": _time(failure.at),
        "message": failure.message or failure.summary,
        "lines": list(failure.lines),
    }


def _time(at: float | None) -> str | None:
    """A pod can report any number as a time, even one that `datetime` cannot represent."""
    if not at or not 0 < at < 1e11:
        return None
    return datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
