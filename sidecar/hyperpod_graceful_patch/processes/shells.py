"""Ends the scripts around the host, so that the commands after it do not run."""

import os
import signal
import time

from .. import variables, waiting
from ..core.outcome import Outcome
from ..protocol import pod_files
from . import proc
from .proc import Process
from .state_folder import StateFolder

_HOOK_SECONDS = 1.0


def stop_parent_shells(
    folder: StateFolder, entrypoint: Process | None, readers: list[Process], outcome: Outcome, seconds: int
) -> int:
    """Returns our own exit code. The entrypoint gives the scripts' traps that many `seconds`."""
    # With no entrypoint script to pass our code on, ending a script would turn a success into 143.
    above = _scripts_above(entrypoint) if entrypoint or outcome.name != "completed" else []
    lines = (f"{outcome.exit} {seconds}", f"{_pids(above)} {os.getpid()}", _pids(readers))
    folder.write(pod_files.RESULT, "\n".join(lines) + "\n")
    # The kubelet reports a hook as failed if it is still running when the container ends.
    if hook := proc.identified(folder.read(pod_files.HOOK)):
        waiting.until(lambda: not hook.alive(), time.monotonic() + _HOOK_SECONDS)
    # A script goes on after a trap that does not exit. A non-zero code at least stops `&& publish`.
    survives = any(script.catches(signal.SIGTERM) for script in above)
    for script in reversed(above):  # The outermost is first, so that none sees its child end and goes on.
        script.send(signal.SIGKILL if script.ignores(signal.SIGTERM) else signal.SIGTERM)
    if entrypoint:
        entrypoint.send(signal.SIGTERM)
    return outcome.exit or (128 + signal.SIGTERM if entrypoint and survives else 0)


def _scripts_above(entrypoint: Process | None) -> list[Process]:
    # Our variable marks this container's processes: with hostPID the chain goes on into the node's.
    found = []
    process = proc.find(os.getppid())
    while process and process.pid not in (1, entrypoint and entrypoint.pid):
        if not process.has_variable(variables.STATE):
            break
        found.append(process)
        process = proc.find(process.parent)
    return found


def output_readers() -> list[Process]:
    """The `tee` and other filters that our output runs through."""
    writer = proc.find(os.getpid())
    if not (writer and (writer.pipe(1) or writer.pipe(2))):
        return []
    candidates = [process for process in proc.everything() if process.has_variable(variables.STATE)]
    chain = [writer]
    for process in chain:
        pipes = {process.pipe(1), process.pipe(2)} - {None}
        chain += [other for other in candidates if other not in chain and other.pipe(0) in pipes]
    return chain[1:]


def _pids(found: list[Process]) -> str:
    return " ".join(str(process.pid) for process in found)
