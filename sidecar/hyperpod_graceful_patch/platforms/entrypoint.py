"""Ends an image's own entrypoint from inside, so that its scripts do not go on as if training had ended."""

import os
import signal
import time

from .. import variables, waiting
from ..core.outcome import Outcome
from ..processes import proc
from ..processes.proc import Process
from ..protocol import pod_files
from .state_folder import StateFolder

_HOOK_SECONDS = 1.0


def end(folder: StateFolder, outcome: Outcome, was_terminated: bool, expects_agent: bool) -> None:
    _release_hook(folder)
    if was_terminated:
        _end_scripts(folder, outcome, expects_agent)


def _release_hook(folder: StateFolder) -> None:
    """The kubelet reports our preStop hook as failed if it is still running when the container ends."""
    folder.remove(pod_files.PARENT)
    if hook := proc.identified(folder.read(pod_files.HOOK)):
        waiting.until(lambda: not hook.alive(), time.monotonic() + _HOOK_SECONDS)


def _end_scripts(folder: StateFolder, outcome: Outcome, expects_agent: bool) -> None:
    first, ours = proc.find(1), os.environ.get(variables.ENTRYPOINT)
    if ours:
        folder.write(pod_files.RESULT, f"{outcome.exit}\n")
    elif not outcome.exit:
        return  # With no script of ours to pass our code on, ending a script would turn a success into 143.
    elif (
        not expects_agent and first and first.has_variable(variables.STATE) and first.program().endswith("sh")
    ):
        _interrupt_everything(first)
    for script in reversed(_scripts_above(ours)):  # The outermost is first, so that none goes on.
        script.terminate()


def _interrupt_everything(first: Process) -> None:
    """A shell that is PID 1 cannot be killed, but it gives up with 130 when its commands die of Ctrl-C."""
    for process in [first, *proc.descendants([1], proc.everything())]:
        if process.pid != os.getpid():
            process.send(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _scripts_above(ours: str | None) -> list[Process]:
    # Our variable marks this container's processes: with hostPID the chain goes on into the node's.
    found = []
    process = proc.find(os.getppid())
    while process and str(process.pid) not in ("1", ours) and process.has_variable(variables.STATE):
        found.append(process)
        process = proc.find(process.parent)
    return found
