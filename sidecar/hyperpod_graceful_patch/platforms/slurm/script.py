"""Starts a batch script, and keeps it from going on to its next line as if its training had ended."""

import os
import shlex
import signal
import time
from collections.abc import Callable

from ... import waiting
from ...processes import command, proc
from ...processes.proc import Process

# From the script's parent to our srun: the job is ending, and the script is held.
HELD_SIGNAL = signal.SIGALRM
# bash_env.sh traps it. Bash runs traps by number, so the script's own for SIGTERM is first.
_EXIT_SIGNAL = 60
MAIN = os.path.join(os.path.dirname(os.path.abspath(__file__)), "main.py")

_PERIOD = 0.02


def interpreter(script: bytes) -> list[str]:
    """As the kernel reads the #! line. A folder for temporary files may forbid running the file itself."""
    return [os.fsdecode(each) for each in script.partition(b"\n")[0][2:].strip().split(None, 1)]


def as_stock(script: bytes, our_lines: int) -> str:
    """A line of bash that runs the script, which follows our lines in the file $0."""
    return f'exec {shlex.join(interpreter(script))} <(tail -n +{our_lines + 1} "$0") "$@"'


def end_steps(deadline: Callable[[], float]) -> None:
    """For the script's parent: holds the shells above our sruns, and waits while those drain their steps."""
    # The scontrol that an srun is just starting has that srun's arguments.
    programs = [each for each in command.processes() if not each.is_fork()]
    sruns = [each for each in programs if each.arguments()[3:5] == [MAIN, "srun"]]
    for shell in dict.fromkeys(above for each in sruns for above in command.ancestors(each.pid)):
        shell.send(signal.SIGSTOP)
        if shell.catches(_EXIT_SIGNAL):
            shell.send(_EXIT_SIGNAL)
    for each in sruns:
        each.send(HELD_SIGNAL)
    waiting.until(
        lambda: not any(map(Process.alive, sruns)) or time.monotonic() >= deadline(), float("inf"), _PERIOD
    )


def end_above(top: int) -> None:
    """For an srun in a script that has no keeper: ends the processes above it, up to that pid."""
    above, process = [], proc.find(os.getppid())
    while process:
        above.append(process)
        if process.pid == top:
            for each in reversed(above):
                each.terminate()
            return
        process = proc.find(process.parent)
