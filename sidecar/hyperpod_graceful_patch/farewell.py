"""From the request to terminate to the process's exit."""

import atexit
import contextlib
import json
import math
import os
import time
import traceback
from typing import NoReturn

from . import console, processes, protocol, shells, waiting
from .outcome import Ending, decide
from .state_folder import StateFolder
from .supervisor import Supervisor

_LEAST_SECONDS = 1.0  # even if the user's preStop hook has used up the whole timeout
_CLOSING_SECONDS = 2.0  # past the deadline; the pod's grace period leaves five


def see_out(supervisor: Supervisor, folder: StateFolder) -> NoReturn:
    """The body of our thread. The agent's own threads are held at their gates meanwhile."""
    try:
        code = _end(supervisor, folder, supervisor.await_termination())
    except BaseException:
        traceback.print_exc()
        code = 1
    # Python's own shutdown would wait for the held threads, and spend half a second unloading torch.
    os._exit(code)


def _end(supervisor: Supervisor, folder: StateFolder, cause: str) -> int:
    config = supervisor.config

    # Drain, with the deadline counted from when the kubelet began to count.
    began = min(supervisor.asked_at, time.monotonic() - (folder.age(protocol.POD_GOING) or 0.0))
    least = supervisor.asked_at + min(config.drain_timeout, _LEAST_SECONDS)
    deadline = max(began + config.drain_timeout, least)
    supervisor.drain_to_end(cause, deadline)

    # Record the outcome first: whatever follows could still be cut off.
    with supervisor.lock:
        ending = decide(supervisor.history.latest)
    seconds = round(time.monotonic() - supervisor.asked_at, 1)
    if config.record:
        with contextlib.suppress(OSError), open(config.record, "w") as file:
            json.dump(_record(supervisor, ending, seconds, cause), file)

    # Stop the API server and pass on the workers' last lines, so that ours is the very last.
    spare = max(0.0, deadline - time.monotonic()) + _CLOSING_SECONDS
    if supervisor.closers:
        waiting.within(spare, *supervisor.closers)
        waiting.within(0.5, atexit._run_exitfuncs)
    launcher = processes.identified(config.launcher)
    surroundings = shells.Surroundings(folder, launcher)
    line = f"outcome={ending.outcome} exit={ending.exit} seconds={seconds} detail={json.dumps(ending.detail)}"
    supervisor.report("ended", line)
    # With no launcher, nobody else waits for `tee`.
    console.say_last(line, patience=max(0.5, deadline - time.monotonic()), until_read=not launcher)

    return surroundings.release(ending, math.ceil(max(0.0, deadline - time.monotonic()) + _CLOSING_SECONDS))


def _record(supervisor: Supervisor, ending: Ending, seconds: float, cause: str) -> dict[str, object]:
    return {
        "v": protocol.VERSION,
        "outcome": ending.outcome,
        "exit": ending.exit,
        "seconds": seconds,
        "detail": ending.detail,
        "cause": cause,
        **supervisor.whereabouts(),
    }
