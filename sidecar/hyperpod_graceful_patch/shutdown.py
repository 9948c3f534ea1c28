"""From the request to terminate to the process's exit."""

import atexit
import contextlib
import json
import math
import os
import time
import traceback
from typing import NoReturn

from . import console, protocol, waiting
from .core.outcome import Outcome, decide, handled
from .core.report import attempt_report, record_bytes
from .processes import proc, shells
from .processes.state_folder import StateFolder
from .supervisor import Supervisor, Termination

_LINK_SECONDS = 0.5  # for the peers to hear the last of us
_CLOSING_SECONDS = 2.0  # our own work may run this far past the deadline; the grace period leaves five


def run(supervisor: Supervisor, folder: StateFolder) -> NoReturn:
    """The body of the shutdown thread. The agent's own threads wait in `worker_access` meanwhile."""
    try:
        code = _shut_down(supervisor, folder, supervisor.await_termination())
    except BaseException:
        traceback.print_exc()
        code = 1
    # Python's own shutdown would wait for the held threads, and spend half a second unloading torch.
    os._exit(code)


def _shut_down(supervisor: Supervisor, folder: StateFolder, termination: Termination) -> int:
    config = supervisor.config
    supervisor.drain_to_end(termination.cause)
    deadline = supervisor.deadline()

    def time_left() -> float:
        return max(0.0, deadline - time.monotonic())

    # Record the outcome first, because the kubelet could still cut off what follows.
    with supervisor.lock:
        outcome = decide(supervisor.history.latest)
        record = _record(supervisor, outcome, termination)
    if config.record:
        with contextlib.suppress(OSError), open(config.record, "wb") as file:
            file.write(record_bytes(record))

    if link := supervisor.peers.link:
        waiting.until(lambda: link.flushed, time.monotonic() + _LINK_SECONDS, 0.001)
        link.close()

    # Stop the API server and pass on the workers' last lines, so that the closing line is the very last.
    if supervisor.closers:
        waiting.within(time_left() + _CLOSING_SECONDS, *supervisor.closers)
        waiting.within(0.5, atexit._run_exitfuncs)
    launcher = proc.identified(config.launcher)
    readers = shells.output_readers() if launcher else []  # the closing line closes our end of the pipe
    detail = json.dumps(outcome.detail, ensure_ascii=False)
    line = f"outcome={outcome.name} exit={outcome.exit} seconds={record.seconds} detail={detail}"
    supervisor.report("ended", line)
    # With no launcher, nobody else waits for `tee`.
    console.say_last(line, patience=max(0.5, time_left()), until_read=not launcher)

    patience = math.ceil(time_left() + _CLOSING_SECONDS)
    return shells.stop_parent_shells(folder, launcher, readers, outcome, patience)


def _record(supervisor: Supervisor, outcome: Outcome, termination: Termination) -> protocol.OutcomeRecord:
    attempt, seconds = supervisor.history.latest, round(time.monotonic() - termination.asked_at, 1)
    return protocol.OutcomeRecord(
        *(outcome.name, outcome.exit, seconds, outcome.detail, termination.cause),
        *supervisor.history.attempt_fields(),
        checkpoint=attempt.drain_checkpoint if attempt else None,
        handled=handled(attempt),
        report=attempt_report(attempt, supervisor.config.pod) if attempt and attempt.start else None,
    )
