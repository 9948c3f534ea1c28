"""The supervisor's main loop: the gang drains, the last drain, the record and the closing line."""

import time

from .. import console, log, waiting
from ..core import outcome as outcomes
from ..core.outcome import Outcome
from ..core.report import attempt_report
from ..protocol import records
from .drain import Drain
from .supervisor import DrainOrder, Supervisor, Termination

_LINK_SECONDS = 0.5  # The peers get this long to hear our last state.


def run(supervisor: Supervisor) -> Outcome:
    """Blocks until the command has ended, or the pod has been terminated and has drained."""
    while order := supervisor.next_gang_drain():
        Drain(supervisor, order).run()
    termination = supervisor.termination
    assert termination
    if termination.drains:
        supervisor.platform.before_last_drain(supervisor.deadline)
        Drain(supervisor, DrainOrder(termination.cause, supervisor.config.drain_signal)).run()
    else:
        supervisor.await_survivors()  # The command's first process may be the rank that was lost.

    # The record comes first, because the kubelet could still cut off what follows.
    with supervisor.lock:
        supervisor.workers.collect()
        supervisor.end_attempt()
        end = supervisor.workload.command_end()
        outcome = outcomes.of_pod(supervisor.history, end, supervisor.config.timed_out_exit)
        log.debug("%s gives %s", end, outcome)
        seconds = round(time.monotonic() - termination.asked_at, 1)
        if outcome.is_recorded:
            supervisor.platform.write_record(_record(supervisor, outcome, termination, seconds))
    if outcome.name == "completed" and supervisor.platform.is_whole_job:
        supervisor.note_completion()

    if link := supervisor.peers.link:
        waiting.until(lambda: link.flushed, time.monotonic() + _LINK_SECONDS, 0.001)
        link.close()

    line = outcome.closing_line(seconds) if supervisor.platform.has_closing_line else None
    was_said = supervisor.workload.close(line)
    if line and outcome.is_recorded:
        supervisor.report("ended", line)
    if line and not was_said:
        console.say_last(line, max(0.5, supervisor.deadline() - time.monotonic()))
    return outcome


def _record(
    supervisor: Supervisor, outcome: Outcome, termination: Termination, seconds: float
) -> records.OutcomeRecord:
    attempt = supervisor.history.latest
    return records.OutcomeRecord(
        *(outcome.name, outcome.exit, seconds, outcome.detail, termination.cause),
        *supervisor.history.attempt_fields(),
        checkpoint=attempt.progress.drain_checkpoint if attempt else None,
        handled=outcomes.handled(attempt),
        report=attempt_report(attempt, supervisor.config.pod) if attempt and attempt.start else None,
    )
