"""The user's command, as a tree of processes."""

import errno
import os
import signal
import time
from collections.abc import Collection, Mapping
from typing import NoReturn

from ... import waiting
from ...processes import proc
from ...processes.proc import Process

_SWEEP_SECONDS = 1.0
_PERIOD = 0.01


class Command:
    def __init__(self, words: list[str], environ: Mapping[str, str]) -> None:
        self.pid = 0
        self.status: int | None = None  # As subprocess gives it: -N for signal N.
        self.was_stopped = False
        self._words, self._environ = words, environ

    @property
    def exit_code(self) -> int:
        """As a shell gives it."""
        status = self.status or 0
        return 128 - status if status < 0 else status

    def start(self) -> None:
        self.status, self.was_stopped = None, False
        # Until the child has dropped our handlers, a signal for it must wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        self.pid = os.fork()
        if self.pid == 0:
            self._become()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _become(self) -> NoReturn:
        """In a session of its own, Ctrl-C cannot end the command or its `tee` before the drain."""
        code = 126
        try:
            os.setsid()
            for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            os.execvpe(self._words[0], self._words, self._environ)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # It is a script with no #! line.
                os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *self._words], self._environ)
            code = 127 if error.errno == errno.ENOENT else code
            os.write(2, os.fsencode(f"{self._words[0]}: {error.strerror}\n"))
        finally:
            os._exit(code)

    def reap(self) -> None:
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def send(self, number: int) -> None:
        if self.status is None and (process := proc.find(self.pid)):
            process.send(number)

    def stop(self, spared: Collection[int]) -> None:
        """Tells the scripts to end, so that no later command runs."""
        self.was_stopped = self.status is None
        tree = processes()
        written = {each.pipe(descriptor) for each in tree for descriptor in (1, 2)} - {None}
        # Parents come first, so that none sees its child end and goes on. `tee` ends after its input.
        for process in tree:
            if process.pid not in spared and process.pipe(0) not in written:
                process.send(signal.SIGKILL if process.ignores(signal.SIGTERM) else signal.SIGTERM)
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


def has_torch(process: Process) -> bool:
    return b"libtorch" in _read(process, "maps")


def environment_of(process: Process) -> dict[str, str]:
    """As it was when the process started."""
    pairs = (entry.partition("=") for entry in os.fsdecode(_read(process, "environ")).split("\0"))
    return {name: value for name, _, value in pairs}


def _read(process: Process, name: str) -> bytes:
    try:
        with open(f"/proc/{process.pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _children_before_exec() -> set[Process]:
    """Such as the `tee` of a script that ran `exec > >(tee log)`, which has to carry the closing line."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return {each for each in proc.everything() if each.parent == os.getpid()}


_INHERITED = _children_before_exec()
