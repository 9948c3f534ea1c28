"""The user's command, as a tree of processes."""

import os
import signal
import time
from collections.abc import Callable, Collection

from .. import waiting
from ..core.worker import shell_code
from . import proc
from .proc import Process

_SWEEP_SECONDS = 1.0
_PERIOD = 0.005
_INHERITED: set[Process] = set()  # Our children that are no part of the command, such as the watchdog.


class Command:
    def __init__(self, pid: int, spawn: Callable[[], int]) -> None:
        self.pid = pid
        self.status: int | None = None  # As subprocess gives it: -N for signal N.
        self.was_stopped = False
        self._spawn = spawn
        # The `tee` of a script that ran `exec > >(tee log)` is our child too, and carries the closing line.
        _INHERITED.update(each for each in _children() if pid not in (each.pid, each.session))

    @property
    def exit_code(self) -> int:
        return shell_code(self.status or 0)

    def start_again(self) -> None:
        self.pid, self.status, self.was_stopped = self._spawn(), None, False

    def reap(self) -> None:
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def send(self, number: int) -> None:
        if self.status is None and (process := proc.find(self.pid)):
            process.send(number)

    def stop(self, spared: Collection[int]) -> None:
        """Tells the scripts to end, so that no later command runs."""
        self.was_stopped |= self.status is None
        tree = processes()
        written = {each.pipe(descriptor) for each in tree for descriptor in (1, 2)} - {None}
        # Parents come first, so that none sees its child end and goes on. `tee` ends after its input.
        for process in tree:
            if process.pid not in spared and process.pipe(0) not in written:
                process.terminate()
        for process in tree:
            process.send(signal.SIGCONT)

    def sweep(self, seconds: float, awaited: Collection[int]) -> None:
        """Waits for the command and those processes, and then ends whatever is left."""

        def have_ended() -> bool:
            return self.status is not None and not any(map(proc.find, awaited))

        waiting.until(have_ended, time.monotonic() + seconds, _PERIOD)
        if not waiting.until(lambda: not processes(), time.monotonic() + _SWEEP_SECONDS, _PERIOD):
            for process in processes():
                process.send(signal.SIGKILL)
        waiting.until(lambda: self.status is not None, time.monotonic() + _SWEEP_SECONDS, _PERIOD)


def processes() -> list[Process]:
    """All that the command has started, parents first. The parent adopts orphans, so none can hide."""
    return proc.descendants([os.getpid()], [each for each in proc.everything() if each not in _INHERITED])


def ancestors(pid: int) -> list[Process]:
    """The processes between the parent and that one, outermost first."""
    found, process = [], proc.find(pid)
    while process and process.parent != os.getpid() and (process := proc.find(process.parent)):
        found.append(process)
    return found[::-1]


def contains(process: Process) -> bool:
    return [*ancestors(process.pid), process][0].parent == os.getpid()


def _children() -> list[Process]:
    return [each for each in proc.everything() if each.parent == os.getpid()]
