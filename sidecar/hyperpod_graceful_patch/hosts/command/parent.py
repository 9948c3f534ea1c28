"""The command's parent: a good PID 1, and the process in which the supervisor runs.

With variables.PARENT set to ALWAYS it is in charge from the start. Otherwise the command may start an
agent, or be no training at all, so it only passes on signals and the exit code until training shows itself.
"""

import os
import signal
import traceback
from collections.abc import Callable

from ... import variables
from ...config import PatchConfig
from ...core.outcome import Outcome
from ...core.worker import INTERRUPTED_CODE
from ...processes import proc, ranks
from ...processes.proc import Process
from ...processes.reaper import Reaper
from ...protocol import pod_files
from ...supervisor import shutdown
from . import announced, entrypoint
from .command import Command
from .host import CommandHost
from .spawn import DRAIN_ON, PASSED_ON, Spawner


class Parent:
    def __init__(self, spawner: Spawner, pid: int, leave: Callable[[int], None]) -> None:
        """The command is running already, as `pid`. `leave` ends this process with an exit code."""
        given, port = spawner.given, spawner.given.get(variables.LINK_PORT, "")
        self._spawner, self._exit = spawner, leave
        self._is_sure = given.get(variables.PARENT) == variables.ALWAYS
        self._is_in_charge = self._has_trained = self._passed_on_termination = False
        self._command = Command(spawner, pid)
        link_port = int(port) if port.isdecimal() and int(port) < 2**16 else None
        self._host = CommandHost(PatchConfig.read(given), self._command, link_port, self._on_training)
        self._supervisor = self._host.supervisor

    def run(self) -> None:
        supervisor = self._supervisor
        try:
            for number in DRAIN_ON:
                signal.signal(number, self._on_termination)
            for number in PASSED_ON:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda number, _: self._command.send(number))
            if self._is_sure and not self._spawner.is_inside:
                self._take_charge()
            with supervisor.lock:  # A signal that has been waiting is handled before the command's end is.
                Reaper(supervisor.lock, self._on_exit).start()
                supervisor.workers.serve(self._spawner.endpoints)
                signal.pthread_sigmask(signal.SIG_SETMASK, [])
            self._exit(self._after(shutdown.run(supervisor)))
        except BaseException:
            traceback.print_exc()
        self._exit(1)

    def _on_training(self) -> bool:
        if self._agent() or self._supervisor.folder.age(pod_files.STOCK) is not None:
            return False
        self._has_trained = True
        self._take_charge()
        return True

    def _take_charge(self) -> None:
        if not self._is_in_charge:
            self._is_in_charge = True
            self._supervisor.open()
            self._supervisor.report("loading", "the command has started")

    def _agent(self) -> Process | None:
        """A patched agent within the command, which handles a termination itself."""
        found = proc.identified(self._supervisor.folder.read(pod_files.AGENT))
        return found if found and found.pid != os.getpid() else None

    def _on_termination(self, number: int, _frame: object) -> None:
        if self._supervisor.folder.age(pod_files.RESULT) is not None:
            return  # An agent has drained, and is ending the scripts above it one by one.
        if agent := self._agent():
            agent.send(number)
        elif self._is_in_charge or (
            any(map(ranks.has_our_module, announced.silent_ranks())) and self._may_drain()
        ):
            self._supervisor.on_signal(number)
        else:
            self._passed_on_termination = True
            self._command.send(signal.SIGTERM)

    def _may_drain(self) -> bool:
        if may := self._supervisor.folder.age(pod_files.STOCK) is None:
            self._supervisor.folder.register()
        return may

    def _on_exit(self, pid: int) -> bool:
        supervisor, command = self._supervisor, self._command
        if pid != command.pid or command.status is not None:
            supervisor.workers.collect()  # An orphaned rank's exit code can be read only before it is reaped.
            return False
        command.reap()
        if command.was_stopped or supervisor.terminating:
            return True
        # In a pod the record is owed. Elsewhere a command that never trained ends as if we were not there.
        if not (self._has_trained or (self._is_in_charge and supervisor.config.record)):
            is_cut_short = self._passed_on_termination and self._is_sure
            self._exit(command.exit_code or (INTERRUPTED_CODE if is_cut_short else 0))
        supervisor.catch_up()
        attempt = supervisor.history.current
        if attempt.running and (number := -(command.status or 0)) in DRAIN_ON:
            supervisor.on_signal(number)  # The signal went to every process, and a script has died of it.
        elif supervisor.draining:
            pass  # The drain's end decides.
        elif attempt.abort_reason and not attempt.finished and not supervisor.peers.fault:
            self._host.train_again_soon()
        else:
            supervisor.leave("the command's end")
        return True

    def _after(self, outcome: Outcome) -> int:
        """Inside an entrypoint, the scripts above must not go on as if training had ended."""
        termination = self._supervisor.termination
        if self._spawner.is_inside and termination and termination.drains and outcome.exit:
            entrypoint.stop(self._supervisor.folder, outcome)
        return outcome.exit
