"""The command under supervision: what follows a drain, and how the command ends."""

import math
import signal
import time

from .. import console, log, waiting
from ..config import PatchConfig
from ..core.outcome import CommandEnd
from ..launchers.launcher import Launcher
from ..links.ranks import RankConnection
from ..platforms.platform import Platform
from ..processes import command, leftovers
from ..processes.command import Command
from ..processes.proc import Process
from ..supervisor.supervisor import Supervisor
from ..supervisor.workload import Workload
from .finder import Finder
from .spawn import DRAIN_ON

_CLOSING_SECONDS = 2.0  # A launcher leaves this long before we would have to kill it.
_PERIOD = 0.05


class CommandWorkload(Workload):
    def __init__(self, config: PatchConfig, platform: Platform, whole: Command) -> None:
        self.supervisor, self._command = Supervisor(config, platform, self), whole
        self._finder = Finder(self.supervisor, whole, self._train_again_soon)
        self._missed_deadline = self._ended_as_stock = False

    def message_kinds(self) -> tuple[type, ...]:
        return self._finder.message_kinds()

    def on_message(self, connection: RankConnection, message: object) -> None:
        self._finder.on_message(connection, message)

    def offspring(self) -> list[Process]:
        return self._finder.offspring()

    def on_termination(self) -> None:
        if launcher := self._finder.launcher:
            launcher.on_termination()

    def on_loss(self) -> None:
        def hold(launcher: Launcher) -> None:
            launcher.hold()
            self.supervisor.await_survivors()
            with self.supervisor.lock:
                if not self.supervisor.draining:
                    launcher.release()

        launcher = self._finder.launcher
        if launcher and not (self._finder.connected or self.supervisor.draining):  # Otherwise it asks first.
            console.start_thread("holding the launcher", lambda: hold(launcher))

    def before_drain(self) -> None:
        if self.supervisor.terminating and not self._finder.launcher:
            self._end_stock_agents()
        with self.supervisor.lock:
            if self.supervisor.terminating:
                self._finder.adopt_silent_ranks()
        if launcher := self._finder.launcher:
            launcher.hold()

    def after_drain(self) -> None:
        supervisor, launcher = self.supervisor, self._finder.launcher
        if launcher is None:  # Nothing has trained, and a script's trap may have an exit code of its own.
            self._end_command(supervisor.seconds_to_close())
        elif launcher.is_resident:
            pass  # Whoever starts its attempts decides what comes next.
        elif launcher.attempt and launcher.attempt.finished:
            with supervisor.lock:
                launcher.release()
            if supervisor.terminating:
                self._let_finish()
        else:
            self._train_again()
        if self._command.status is not None:
            supervisor.leave()  # It has ended during the drain, and was not started again.

    def on_command_end(self) -> None:
        """The lock is held."""
        supervisor, attempt, launcher = (
            self.supervisor,
            self.supervisor.history.current,
            self._finder.launcher,
        )
        log.debug("the command has ended with status %s", self._command.status)
        if self._command.was_stopped or supervisor.terminating:
            return
        supervisor.catch_up()
        is_resident = bool(launcher and launcher.is_resident)
        if (attempt.running or self._finder.connected) and (
            number := -(self._command.status or 0)
        ) in DRAIN_ON:
            supervisor.on_signal(number)  # The signal went to every process, and a script has died of it.
        elif supervisor.draining:
            pass  # The drain's end decides.
        elif attempt.abort_reason and not (attempt.finished or supervisor.peers.fault or is_resident):
            self._train_again_soon()
        else:
            supervisor.leave()

    def command_end(self) -> CommandEnd:
        supervisor, finder, whole = self.supervisor, self._finder, self._command
        has_ended = whole.status is not None and not whole.was_stopped
        if supervisor.was_terminated:  # Only a command whose training had finished ends by itself then.
            has_finished = supervisor.history.current.finished and not finder.is_cut_short
            has_ended = has_ended and has_finished and (whole.status or 0) >= 0
        return CommandEnd(
            code=whole.exit_code,
            by_itself=has_ended,
            ran_as_stock=self._ended_as_stock or bool(finder.unknown_launchers),
            has_trained=finder.has_trained,
            is_resident=bool(finder.launcher and finder.launcher.is_resident),
            expects_agent=supervisor.config.expects_agent,
            owes_outcome=supervisor.platform.owes_outcome,
            unprotected=finder.unprotected,
            missed_deadline=self._missed_deadline,
        )

    def close(self, closing_line: str | None) -> bool:
        if not self.supervisor.was_terminated:
            return False
        launcher = self._finder.connected
        was_said = bool(launcher and closing_line and launcher.say_last(closing_line))
        self._end_command(self.supervisor.seconds_to_close())
        return was_said

    def _end_stock_agents(self) -> None:
        """An agent that runs without the patch gets SIGTERM, and as long as it would have without us."""
        if not (agents := self._finder.stock_agents()):
            return
        self._ended_as_stock = True
        if not self._finder.unknown_launchers:
            console.say("training ran without the patch, so it ends as it would without us")
        self._command.send(signal.SIGTERM)
        for agent in agents:
            if agent.pid != self._command.pid:
                agent.send(signal.SIGTERM)
        waiting.until(lambda: not any(agent.alive() for agent in agents), math.inf, _PERIOD)

    def _train_again(self) -> None:
        """Another pod is leaving, so this one starts its ranks again and they wait for the replacement."""
        supervisor, finder, launcher = self.supervisor, self._finder, self._finder.launcher
        while supervisor.platform.going_for() is not None and not supervisor.terminating:
            time.sleep(_PERIOD)  # It is this pod that leaves, once the user's preStop hook has ended.
        with supervisor.lock:
            if supervisor.terminating or launcher is None:
                return
            supervisor.stop_attempt("is starting its ranks again")
            supervisor.end_attempt()
            if launcher.was_signalled:
                launcher.restart()
                return
            supervisor.stay()
            # A replacement runs its command from the top, so it would not meet us in a later stage.
            if not finder.had_earlier_stage and launcher.restart():
                return
            self._command.was_stopped = True
        self._end_command(supervisor.config.drain_timeout)
        with supervisor.lock:
            if not supervisor.terminating:
                finder.launcher, finder.had_earlier_stage = None, False
                self._command.start_again()

    def _train_again_soon(self) -> None:
        console.start_thread("starting the ranks again", self._train_again)

    def _let_finish(self) -> None:
        """Training has reached its end, so the commands after it may run for as long as they do any work."""
        activity = leftovers.Activity()
        while self._command.status is None and not self._finder.is_cut_short:
            self._missed_deadline = time.monotonic() >= self.supervisor.deadline()
            if self._missed_deadline or activity.quiet_for(command.processes()) >= leftovers.QUIET_SECONDS:
                return
            time.sleep(_PERIOD)

    def _end_command(self, seconds: float) -> None:
        with self.supervisor.lock:
            launcher = self._finder.connected
            told = [launcher.pid] if launcher else []
            self._command.stop(spared=told)
            if launcher:
                launcher.leave(max(0.0, seconds - _CLOSING_SECONDS))
        self._command.sweep(seconds, awaited=told)
