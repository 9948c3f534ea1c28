"""What this pod tells the operator of its attempts."""

import json
from dataclasses import replace

from ..protocol import codec
from ..protocol.records import AttemptReport, OutcomeRecord
from . import failures
from .attempt import Attempt, Event, Start
from .outcome import decide

_RECORD_BYTES = 4096  # The kubelet keeps only the end of a longer termination message.


def attempt_report(attempt: Attempt, pod: str) -> AttemptReport:
    start, outcome = attempt.start or Start(), decide(attempt) if attempt.ended else None
    times = {event: attempt.wall_time(moment) for event, moment in attempt.times.items()}
    progress = attempt.progress
    return AttemptReport(
        *(start.key, start.number, start.nodes, start.node_rank, attempt.began_wall),
        ended=times.get(Event.ENDED),
        outcome=outcome.name if outcome else None,
        detail=outcome.detail if outcome else "",
        failure=failures.first_in_job(attempt, pod),
        drain_began=times.get(Event.DRAIN_BEGAN),
        preempted=attempt.preempted,
        resumed_step=progress.resumed_step,
        checkpoints=tuple(progress.checkpoints),
        resume_check=progress.resume_check,
        fresh_loops=tuple(progress.fresh_loops),
        incidents=tuple(progress.incidents),
        saving_seconds=round(progress.saving_seconds, 3),
    )


def record_bytes(record: OutcomeRecord) -> bytes:
    """The record as JSON, less the parts that make it too long: old checkpoints first, then lines."""
    while True:
        text = json.dumps(codec.to_json(record), ensure_ascii=False).encode(errors="replace")
        report = record.report
        if len(text) <= _RECORD_BYTES:
            return text
        if report is None:
            record = replace(record, detail=record.detail[:200], checkpoint=None)
        elif len(report.checkpoints) > 1:
            record = replace(record, report=replace(report, checkpoints=report.checkpoints[1:]))
        elif report.failure and report.failure.lines:
            failure = replace(report.failure, lines=report.failure.lines[1:])
            record = replace(record, report=replace(report, failure=failure))
        else:
            record = replace(record, report=replace(report, detail="") if report.detail else None)
