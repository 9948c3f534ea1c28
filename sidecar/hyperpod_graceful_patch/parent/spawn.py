"""Starts the command before the rest of the parent has loaded, so it imports next to nothing."""

from __future__ import annotations

import errno
import os
import signal

from .. import log, variables
from ..launchers import programs
from ..links.endpoints import Endpoints
from . import shims

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

DRAIN_ON = (signal.SIGTERM, signal.SIGINT)
PASSED_ON = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class Unprotected(Exception):
    """The command is to run as stock, for this reason."""


class Spawner:
    def __init__(self, words: list[str], given: dict[str, str], is_inside: bool) -> None:
        """`given` is the environment with which the parent was started."""
        if variables.PARENT in given and (program := programs.remote_launcher(words)):
            raise Unprotected(programs.out_of_reach(program))
        self.words, self.given, self.is_inside = words, given, is_inside
        self.endpoints = Endpoints(given.get(variables.RUN_ID))
        self._shims = shims.Shims(given, self.endpoints.name)
        added = self.endpoints.variables(checkpoint=given.get(variables.CHECKPOINT) == "auto")
        self._environ = given | added | self._shims.variables
        self._watchdog: tuple[int, int] | None = None  # Its pid, and our end of its pipe.

    def spawn(self) -> int:
        # In a session of its own, Ctrl-C cannot end the command or its `tee` before the drain.
        pid = _start_session(self.words, self._environ)
        if os.getpid() != 1:  # With PID 1 the kernel ends every other process.
            with log.suppress(OSError):
                self._watchdog = self._watchdog or self._start_watchdog()
                os.write(self._watchdog[1], b"%d\n" % pid)
        return pid

    def exit(self, code: int) -> NoReturn:
        """Ends this process, and leaves alone whatever the command has left running."""
        if self._watchdog:
            with log.suppress(OSError):
                os.kill(self._watchdog[0], signal.SIGKILL)
        self._shims.remove()
        os._exit(code)

    def _start_watchdog(self) -> tuple[int, int]:
        theirs, ours = os.pipe()
        script = os.path.join(os.path.dirname(__file__), "watchdog.sh")
        words = ["/bin/sh", script, f"{variables.RANK_SOCKET}={self.endpoints.name}", self._shims.folder]
        pid = _start_session(words, {"PATH": self.given.get("PATH", os.defpath)}, stdin=theirs)
        os.close(theirs)
        return pid, ours

    def follow_as_stock(self, pid: int) -> int:
        """For a parent that has started the command, but cannot load. Returns the command's exit code."""
        os.close(self.endpoints.listener)
        for number in (*DRAIN_ON, *PASSED_ON):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        while (ended := os.wait())[0] != pid:
            pass
        code = os.waitstatus_to_exitcode(ended[1])
        return 128 - code if code < 0 else code


def _start_session(words: list[str], environ: dict[str, str], stdin: int | None = None) -> int:
    # Until the child has dropped our handlers, a signal for it must wait.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*DRAIN_ON, *PASSED_ON])
    pid = os.fork()
    if pid == 0:
        os.setsid()
        if stdin is not None:
            os.dup2(stdin, 0)
        _become(words, environ)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pid


def _become(words: list[str], environ: dict[str, str]) -> NoReturn:
    """Runs the command in this process, and fails as a shell would."""
    code = 126
    try:
        for number in (signal.SIGPIPE, signal.SIGXFSZ, *DRAIN_ON):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.execvpe(words[0], words, environ)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # It is a script with no #! line.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *words], environ)
        code = 127 if error.errno == errno.ENOENT else code
        os.write(2, os.fsencode(f"{words[0]}: {error.strerror}\n"))
    finally:
        os._exit(code)
