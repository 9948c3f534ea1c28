"""Starts the command before the rest of the parent has loaded, so it imports next to nothing."""

from __future__ import annotations

import errno
import os
import signal

from ... import variables
from ...launchers import programs
from ...links.endpoints import Endpoints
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
        if program := programs.remote_launcher(words):
            raise Unprotected(programs.out_of_reach(program))
        self.words, self.given, self.is_inside = words, given, is_inside
        self.endpoints = Endpoints(given.get(variables.RUN_ID))
        added = self.endpoints.variables(checkpoint=given.get(variables.CHECKPOINT) == "auto")
        added[variables.ADDED] = " ".join([variables.ADDED, *(added.keys() - given.keys())])
        added |= {} if is_inside else shims.path_with_shims(given, given.get(variables.STATE))
        ours = (variables.PARENT, variables.TEMPORARY)
        self._environ = {name: value for name, value in given.items() if name not in ours} | added

    def spawn(self) -> int:
        # Until the child has dropped our handlers, a signal for it must wait.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*DRAIN_ON, *PASSED_ON])
        pid = os.fork()
        if pid == 0:
            # In a session of its own, Ctrl-C cannot end the command or its `tee` before the drain.
            os.setsid()
            _become(self.words, self._environ)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid

    def follow_as_stock(self, pid: int) -> int:
        """For a parent that has started the command, but cannot load. Returns the command's exit code."""
        os.close(self.endpoints.listener)
        for number in (*DRAIN_ON, *PASSED_ON):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        while (ended := os.wait())[0] != pid:
            pass
        return shell_code(os.waitstatus_to_exitcode(ended[1]))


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


def shell_code(status: int) -> int:
    return 128 - status if status < 0 else status
