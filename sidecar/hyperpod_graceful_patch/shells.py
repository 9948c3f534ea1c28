"""Ends the scripts around the agent, so that commands after `hyperpodrun` do not run."""

import os
import signal
import time

from . import processes, protocol, waiting
from .outcome import Ending
from .processes import Process
from .state_folder import StateFolder

_HOOK_SECONDS = 1.0


class Surroundings:
    def __init__(self, folder: StateFolder, launcher: Process | None) -> None:
        self._folder, self._launcher = folder, launcher
        self._me = [me] if (me := processes.find(os.getpid())) else []
        self._readers = _readers(self._me[0]) if self._me and launcher else []

    def release(self, ending: Ending, patience: int) -> int:
        """The agent's last act. The scripts' traps may take `patience` seconds. Returns its exit code."""
        launcher = self._launcher
        # With no launcher to pass our code on, ending a script would turn a success into 143.
        above = _scripts_above(launcher) if launcher or ending.outcome != "completed" else []
        lines = (f"{ending.exit} {patience}", _pids([*above, *self._me]), _pids(self._readers))
        self._folder.write(protocol.RESULT, "\n".join(lines) + "\n")
        # A hook that is still open when the container ends is reported as failed.
        if hook := processes.identified(self._folder.read(protocol.HOOK)):
            waiting.until(lambda: not hook.alive(), time.monotonic() + _HOOK_SECONDS)
        # A script outlives a trap that does not exit. Failing at least keeps it from `&& publish`.
        survives = any(script.catches(signal.SIGTERM) for script in above)
        for script in reversed(above):  # outermost first, so that none sees its child end and goes on
            script.send(signal.SIGKILL if script.ignores(signal.SIGTERM) else signal.SIGTERM)
        if launcher:
            launcher.send(signal.SIGTERM)
        return ending.exit or (128 + signal.SIGTERM if launcher and survives else 0)


def _scripts_above(launcher: Process | None) -> list[Process]:
    # Our variable marks this container's processes: with hostPID the chain goes on into the node's.
    found = []
    process = processes.find(os.getppid())
    while process and process.pid not in (1, launcher and launcher.pid):
        if not process.has_variable(protocol.STATE):
            break
        found.append(process)
        process = processes.find(process.parent)
    return found


def _readers(writer: Process) -> list[Process]:
    """The `tee` and other filters that our output runs through."""
    if not (writer.pipe(1) or writer.pipe(2)):
        return []
    candidates = [process for process in processes.everything() if process.has_variable(protocol.STATE)]
    chain = [writer]
    for process in chain:
        pipes = {process.pipe(1), process.pipe(2)} - {None}
        chain += [other for other in candidates if other not in chain and other.pipe(0) in pipes]
    return chain[1:]


def _pids(found: list[Process]) -> str:
    return " ".join(str(process.pid) for process in found)
