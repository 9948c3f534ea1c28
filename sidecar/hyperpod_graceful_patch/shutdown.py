"""From the request to terminate to the process's exit."""

import atexit
import contextlib
import json
import math
import os
import time
import traceback
from typing import NoReturn

from . import codec, console, protocol, waiting
from .core.outcome import decide
from .processes import proc, shells
from .processes.state_folder import StateFolder
from .supervisor import Supervisor

_LEAST_SECONDS = 1.0  # workers get this long even if the user's preStop hook has used up the timeout
_CLOSING_SECONDS = 2.0  # our own work may run this far past the deadline; the grace period leaves five


def run(supervisor: Supervisor, folder: StateFolder) -> NoReturn:
    """The body of the shutdown thread. The agent's own threads wait in `worker_access` meanwhile."""
    try:
        code = _shut_down(supervisor, folder, *supervisor.await_termination())
    except BaseException:
        traceback.print_exc()
        code = 1
    # Python's own shutdown would wait for the held threads, and spend half a second unloading torch.
    os._exit(code)


def _shut_down(supervisor: Supervisor, folder: StateFolder, cause: str, asked_at: float) -> int:
    config = supervisor.config

    # Drain, with the deadline counted from when the kubelet began to count.
    began = min(asked_at, time.monotonic() - (folder.age(protocol.POD_GOING) or 0.0))
    deadline = max(began + config.drain_timeout, asked_at + min(config.drain_timeout, _LEAST_SECONDS))
    supervisor.drain_to_end(cause, deadline)

    def time_left() -> float:
        return max(0.0, deadline - time.monotonic())

    # Record the outcome first, because the kubelet could still cut off what follows.
    with supervisor.lock:
        outcome, fields = decide(supervisor.history.latest), supervisor.history.attempt_fields()
    seconds = round(time.monotonic() - asked_at, 1)
    if config.record:
        record = protocol.OutcomeRecord(outcome.name, outcome.exit, seconds, outcome.detail, cause, *fields)
        with contextlib.suppress(OSError), open(config.record, "w") as file:
            json.dump(codec.to_json(record), file)

    # Stop the API server and pass on the workers' last lines, so that the closing line is the very last.
    if supervisor.closers:
        waiting.within(time_left() + _CLOSING_SECONDS, *supervisor.closers)
        waiting.within(0.5, atexit._run_exitfuncs)
    launcher = proc.identified(config.launcher)
    readers = shells.output_readers() if launcher else []  # the closing line closes our end of the pipe
    line = f"outcome={outcome.name} exit={outcome.exit} seconds={seconds} detail={json.dumps(outcome.detail)}"
    supervisor.report("ended", line)
    # With no launcher, nobody else waits for `tee`.
    console.say_last(line, patience=max(0.5, time_left()), until_read=not launcher)

    patience = math.ceil(time_left() + _CLOSING_SECONDS)
    return shells.stop_parent_shells(folder, launcher, readers, outcome, patience)
