"""Ends an image's own entrypoint from inside, in a container that has no command for us to wrap."""

import os
import signal
import time

from ... import variables, waiting
from ...core.outcome import Outcome
from ...processes import proc, shells
from ...processes.state_folder import StateFolder
from ...protocol import pod_files

_HOOK_SECONDS = 1.0


def stop(folder: StateFolder, outcome: Outcome) -> None:
    """The scripts above us must not go on, or exit 0, as if training had ended."""
    first = proc.find(1)
    if not (first and first.has_variable(variables.STATE) and first.program().endswith("sh")):
        shells.stop_parent_shells(folder, None, [], outcome, 0)
        return
    # The kubelet reports a hook as failed if it is still running when the container ends.
    folder.write(pod_files.RESULT, f"{outcome.exit} 0\n")
    if hook := proc.identified(folder.read(pod_files.HOOK)):
        waiting.until(lambda: not hook.alive(), time.monotonic() + _HOOK_SECONDS)
    # A shell that is PID 1 cannot be killed, but it gives up with 130 when its commands die of Ctrl-C.
    for process in [first, *proc.descendants([1], proc.everything())]:
        if process.pid != os.getpid():
            process.send(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)
