"""The command host: what follows a drain, and how the command ends."""

import threading
import time
from collections.abc import Callable

from ... import console
from ...config import PatchConfig
from ...core.outcome import Outcome
from ...core.worker import INTERRUPTED_CODE
from ...links.ranks import RankConnection
from ...processes import leftovers
from ...processes.proc import Process
from ...protocol import pod_files
from ...supervisor.host import Host
from ...supervisor.supervisor import Supervisor
from . import command, decisions
from .command import Command
from .finder import Finder
from .torchrun import messages

_CLOSING_SECONDS = 2.0  # torchrun leaves this long before we would have to kill it.
_PERIOD = 0.05


class CommandHost(Host):
    message_kinds = messages.FROM_TORCHRUN

    def __init__(
        self, config: PatchConfig, whole: Command, link_port: int | None, take_charge: Callable[[], bool]
    ) -> None:
        self.supervisor, self.command = Supervisor(config, self), whole
        self.finder = Finder(self.supervisor, whole, link_port, take_charge, self.train_again_soon)
        self._missed_deadline = False

    def on_message(self, connection: RankConnection, message: object) -> None:
        try:
            self.finder.on_message(connection, message)
        except Exception as error:  # torchrun waits for our answers, so an error of ours must cut it loose.
            console.say(f"not protected: an error in hyperpod-graceful ({error!r}); running as stock")
            connection.hang_up()

    def offspring(self) -> list[Process]:
        return self.finder.offspring()

    def before_drain(self) -> None:
        with self.supervisor.lock:
            if self.supervisor.terminating:
                self.finder.adopt_silent_ranks()
        if launcher := self.finder.launcher:
            launcher.hold()

    def after_drain(self) -> None:
        supervisor, launcher = self.supervisor, self.finder.launcher
        with supervisor.lock:
            has_finished = bool(launcher and launcher.attempt and launcher.attempt.finished)
            if launcher and has_finished:
                launcher.release()
        if not has_finished:
            self._train_again()
        elif supervisor.terminating:
            self._let_finish()
        if self.command.status is not None:
            supervisor.leave("the command's end")  # It has ended during the drain, and was not started again.

    def _train_again(self) -> None:
        """Another pod is leaving, so this one starts its ranks again and they wait for the replacement."""
        supervisor, launcher = self.supervisor, self.finder.launcher
        while supervisor.folder.age(pod_files.POD_GOING) is not None and not supervisor.terminating:
            time.sleep(_PERIOD)  # It is this pod that leaves, once the user's preStop hook has ended.
        with supervisor.lock:
            if supervisor.terminating or launcher is None:
                return
            supervisor.stop_attempt("is starting its ranks again")
            supervisor.end_attempt()
            if launcher.was_signalled:
                launcher.restart()
                return
            console.say("this pod stays: starting again, and waiting for the other pods")
            supervisor.report("ready", "waiting for the other pods")
            self.finder.is_rejoining = True
            # A replacement runs its command from the top, so it would not meet us in a later stage.
            if not self.finder.had_earlier_stage and launcher.restart():
                return
            self.command.was_stopped = True
        self._end_command(supervisor.config.drain_timeout)
        with supervisor.lock:
            if not supervisor.terminating:
                self.finder.launcher, self.finder.had_earlier_stage = None, False
                self.command.start_again()

    def train_again_soon(self) -> None:
        threading.Thread(target=self._train_again, name="hyperpod-graceful-restart", daemon=True).start()

    def _let_finish(self) -> None:
        """Training has reached its end, so the commands after it may run for as long as they do any work."""
        activity = leftovers.Activity()
        while self.command.status is None and not self.finder.is_cut_short:
            self._missed_deadline = time.monotonic() >= self.supervisor.deadline()
            if self._missed_deadline or activity.quiet_for(command.processes()) >= leftovers.QUIET_SECONDS:
                return
            time.sleep(_PERIOD)

    def final_outcome(self, outcome: Outcome) -> Outcome:
        termination, attempt = self.supervisor.termination, self.supervisor.history.current
        # After a termination, a command that ends while its training has not finished was ended by it.
        is_own = self.command.status is not None and not self.command.was_stopped
        if termination and termination.drains:
            is_own = (
                is_own
                and attempt.finished
                and not self.finder.is_cut_short
                and (self.command.status or 0) >= 0
            )
        if self.finder.unprotected and outcome.name == "idle" and not is_own:
            return Outcome("interrupted", INTERRUPTED_CODE, f"nothing was saved: {self.finder.unprotected}")
        own_code = self.command.exit_code if is_own else None
        return decisions.final_outcome(
            outcome, decisions.Ending(own_code, attempt.stopped, self._missed_deadline)
        )

    def close(self, seconds: float) -> None:
        termination = self.supervisor.termination
        if termination and termination.drains:
            self._end_command(seconds)

    def _end_command(self, seconds: float) -> None:
        torchrun = self.finder.torchrun
        told = [torchrun.pid] if torchrun else []
        with self.supervisor.lock:
            self.command.stop(spared=told)
            if torchrun:
                torchrun.leave(max(0.0, seconds - _CLOSING_SECONDS))
        self.command.sweep(seconds, awaited=told)
