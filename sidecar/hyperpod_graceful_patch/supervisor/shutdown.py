"""The supervisor's main loop: the gang drains, the last drain, the record and the closing line."""

import contextlib
import json
import time

from .. import console, waiting
from ..core.outcome import Outcome, decide, handled, with_resume
from ..core.report import attempt_report, record_bytes
from ..processes import proc
from ..protocol import records
from .drain import Drain
from .supervisor import DrainOrder, Supervisor, Termination

_LINK_SECONDS = 0.5  # The peers get this long to hear our last state.
_CLOSING_SECONDS = 2.0  # Our own work may run this far past the deadline; the grace period leaves five.


def run(supervisor: Supervisor) -> Outcome:
    """Blocks until the pod has been terminated and has drained. The host then exits."""
    while order := supervisor.next_gang_drain():
        Drain(supervisor, order).run()
    termination = supervisor.termination
    assert termination
    if termination.drains:
        Drain(supervisor, DrainOrder(termination.cause, supervisor.config.drain_signal)).run()

    # The record comes first, because the kubelet could still cut off what follows.
    with supervisor.lock:
        supervisor.workers.collect()
        supervisor.end_attempt()
        outcome = supervisor.host.final_outcome(decide(supervisor.history.latest))
        outcome = with_resume(outcome, supervisor.history.attempts)
        seconds = _write_record(supervisor, outcome, termination)
    if outcome.name == "completed":
        supervisor.note_completion()

    if link := supervisor.peers.link:
        waiting.until(lambda: link.flushed, time.monotonic() + _LINK_SECONDS, 0.001)
        link.close()
    supervisor.host.close(seconds_to_close(supervisor))

    detail = json.dumps(outcome.detail, ensure_ascii=False)
    line = f"outcome={outcome.name} exit={outcome.exit} seconds={seconds} detail={detail}"
    supervisor.report("ended", line)
    if supervisor.host.prints_closing_line:
        # With no entrypoint script above us, nobody else waits for `tee` to read the line.
        until_read = not proc.identified(supervisor.config.entrypoint)
        console.say_last(line, max(0.5, supervisor.deadline() - time.monotonic()), until_read)
    return outcome


def seconds_to_close(supervisor: Supervisor) -> float:
    return max(0.0, supervisor.deadline() - time.monotonic()) + _CLOSING_SECONDS


def _write_record(supervisor: Supervisor, outcome: Outcome, termination: Termination) -> float:
    """Returns the seconds that the termination has taken."""
    config, attempt = supervisor.config, supervisor.history.latest
    seconds = round(time.monotonic() - termination.asked_at, 1)
    record = records.OutcomeRecord(
        *(outcome.name, outcome.exit, seconds, outcome.detail, termination.cause),
        *supervisor.history.attempt_fields(),
        checkpoint=attempt.progress.drain_checkpoint if attempt else None,
        handled=handled(attempt),
        report=attempt_report(attempt, config.pod) if attempt and attempt.start else None,
    )
    if config.record and supervisor.host.writes_record:
        with contextlib.suppress(OSError), open(config.record, "wb") as file:
            file.write(record_bytes(record))
    return seconds
