"""What this pod tells the operator of its attempts."""

import json
from dataclasses import replace

from .. import codec
from ..protocol import AttemptReport, OutcomeRecord
from . import failures
from .history import Attempt, Start
from .outcome import decide

_RECORD_BYTES = 4096  # the kubelet keeps only the end of a longer termination message


def attempt_report(attempt: Attempt, pod: str) -> AttemptReport:
    start, outcome = attempt.start or Start(), decide(attempt) if attempt.ended else None
    own = failures.of_attempt(attempt, pod)
    # The hub's choice is by one clock, so this pod's own counts only if the hub cannot have heard of it.
    agreed = attempt.first_failure
    unheard = own and (not agreed or own.effect < agreed.effect)
    if agreed and agreed.effect and agreed.kind != "deadline" and attempt.notice and not own:
        agreed = None  # a rank lost a pod that was terminated, which is no failure
    return AttemptReport(
        *(start.key, start.number, start.nodes, start.node_rank, attempt.began_wall),
        ended=attempt.wall_time(attempt.ended) if attempt.ended else None,
        outcome=outcome.name if outcome else None,
        detail=outcome.detail if outcome else "",
        failure=own if unheard else agreed,
        drain_began=attempt.wall_time(attempt.drain_began) if attempt.drain_began else None,
        preempted=attempt.preempted,
        resumed_step=attempt.resumed_step,
        checkpoints=tuple(attempt.checkpoints),
        resume_check=attempt.resume_check,
        fresh_loops=tuple(attempt.fresh_loops),
        incidents=tuple(attempt.incidents),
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
