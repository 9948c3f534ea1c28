"""The command's parent: a good PID 1, and the process in which the supervisor runs."""

import signal
import traceback

from .. import platforms
from ..config import PatchConfig
from ..processes.command import Command
from ..processes.reaper import Reaper
from ..supervisor import shutdown
from .spawn import DRAIN_ON, PASSED_ON, Spawner
from .workload import CommandWorkload


class Parent:
    def __init__(self, spawner: Spawner, pid: int) -> None:
        """The command is running already, as `pid`."""
        self._spawner, self._command = spawner, Command(pid, spawner.spawn)
        config = PatchConfig.read(spawner.given)
        self._workload = CommandWorkload(config, platforms.detect(config), self._command)
        self._supervisor = self._workload.supervisor

    def run(self) -> None:
        supervisor, code = self._supervisor, 1
        try:
            for number in DRAIN_ON:
                signal.signal(number, supervisor.on_signal)
            for number in PASSED_ON:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda number, _: self._command.send(number))
            supervisor.open()
            with supervisor.lock:  # A signal that has been waiting is handled before the command's end is.
                Reaper(supervisor.lock, self._on_exit).start()
                supervisor.workers.serve(self._spawner.endpoints)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
            outcome = shutdown.run(supervisor)
            code = outcome.exit
            supervisor.platform.close(self._command.pid)
            if self._spawner.is_inside:
                supervisor.platform.end_entrypoint(outcome, supervisor.was_terminated)
        except BaseException:
            traceback.print_exc()
        self._spawner.exit(code)

    def _on_exit(self, pid: int) -> bool:
        if pid != self._command.pid or self._command.status is not None:
            self._supervisor.workers.collect()  # An orphan's exit code can be read only before it is reaped.
            return False
        self._command.reap()
        self._workload.on_command_end()
        return True
