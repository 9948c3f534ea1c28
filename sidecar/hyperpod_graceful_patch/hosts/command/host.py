"""The command host: finds the launcher within the command, and decides what follows a drain."""

import os
import threading
import time
from collections.abc import Callable

from ... import console, protocol, waiting
from ...core.attempt import Event
from ...core.outcome import Outcome
from ...core.worker import INTERRUPTED_CODE
from ...links.ranks import RankConnection
from ...processes import leftovers, proc, ranks
from ...processes.proc import Process
from ...supervisor.host import Host
from ...supervisor.supervisor import Supervisor
from . import announced, command, decisions, programs
from .announced import AnnouncedRanks
from .command import Command
from .launcher import Launcher
from .listener import Listener
from .torchrun import messages
from .torchrun.follower import Torchrun

_CLOSING_SECONDS = 2.0  # torchrun leaves this long before we would have to kill it.
_PERIOD = 0.05


class CommandHost(Host):
    """`take_charge` is called when training shows itself. It returns False if an agent is in charge."""

    message_kinds = messages.FROM_TORCHRUN
    supervisor: Supervisor
    command: Command

    def __init__(self, take_charge: Callable[[], bool], link_port: int | None) -> None:
        self._take_charge, self._link_port = take_charge, link_port
        self._launcher: Launcher | None = None
        self._listener: Listener | None = None
        self._launchers: set[Process] = set()  # Their exceptions only repeat those of their ranks.
        self._lightning: set[Process] = set()
        self._is_rejoining = False
        self._had_earlier_stage = False  # The command has finished a training run together with other pods.
        self._is_cut_short = False  # More training was about to begin while the command was left to finish.
        self._missed_deadline = False
        self._unprotected: str | None = None
        self._born = 0  # The time, in the kernel's ticks, at which the attempt's first worker started.

    # Messages. The lock is held.

    def on_message(self, connection: RankConnection, message: object) -> None:
        try:
            self._on_message(connection, message)
        except Exception as error:  # torchrun waits for our answers, so an error of ours must cut it loose.
            console.say(f"not protected: an error in hyperpod-graceful ({error!r}); running as stock")
            connection.hang_up()

    def _on_message(self, connection: RankConnection, message: object) -> None:
        sender = proc.find(connection.pid) if message else None
        if sender and not command.contains(sender):
            connection.hang_up()
            return
        if isinstance(message, messages.Launching):
            self._on_torchrun(connection)
        elif sender and not self._is_known(sender.pid):
            self._on_stranger(connection, sender, message)
        if launcher := self._launcher:
            launcher.on_message(connection, message)
        if not self._born and (workers := self.supervisor.history.current.workers):
            self._born = first.started if (first := proc.find(workers[0].pid)) else 0

    def _is_known(self, pid: int) -> bool:
        if ranks.worker_of(pid, self.supervisor.history.current.workers):
            return True
        launcher = self._launcher
        is_torchrun = isinstance(launcher, Torchrun) and launcher.is_connected
        return bool(
            launcher and is_torchrun and launcher.pid in [pid, *(each.pid for each in command.ancestors(pid))]
        )

    def _on_torchrun(self, connection: RankConnection) -> None:
        supervisor, before = self.supervisor, self._launcher
        supervisor.workers.collect()
        is_second = isinstance(before, Torchrun) and before.is_connected and not before.has_left
        if is_second or supervisor.history.current.running or not self._take_charge():
            if self._launcher:
                console.say("not protected: a second launcher runs beside the first, and runs as stock")
            connection.hang_up()
            return
        self._launchers.update(command.ancestors(connection.pid), filter(None, [proc.find(connection.pid)]))
        self._begin_launcher()
        self._launcher = Torchrun(
            supervisor, connection, self._listen, self._train_again_soon, self._is_rejoining
        )

    def _on_stranger(self, connection: RankConnection, process: Process, message: object) -> None:
        above = command.ancestors(process.pid)
        if message == protocol.Imported("lightning"):
            self._lightning.add(process)
        elif isinstance(self._launcher, Torchrun) and self._launcher.is_connected:
            pass  # It belongs to a second launcher.
        elif announced.is_from_rank(message):
            # Lightning's first process starts the other ranks before it joins their group itself.
            is_started = isinstance(message, protocol.Announce) and message.stage == "started"
            self._adopt(above[-1] if is_started and above and above[-1] in self._lightning else process)
        elif isinstance(message, protocol.Raised) and process not in self._launchers:
            is_only_one = not self.supervisor.history.current.running
            if is_only_one and process.has_loaded("libtorch"):
                self._adopt(process)
        if isinstance(message, protocol.Loop) and not self._is_known(process.pid):
            connection.hang_up()  # It runs as stock, and must not wait for our answers.

    def _adopt(self, process: Process) -> None:
        supervisor = self.supervisor
        supervisor.workers.collect()
        if not self._take_charge():
            return
        environ = process.environment()
        if remote := decisions.remote_launcher(environ):
            if not self._unprotected:
                self._unprotected = programs.out_of_reach(remote)
                console.say(f"not protected: {self._unprotected}; running as stock")
            return
        if Event.TERMINATED in supervisor.history.current.times:
            self._is_cut_short = True
            return
        if not (isinstance(self._launcher, AnnouncedRanks) and supervisor.history.current.running):
            self._begin_launcher()
            start = decisions.place(environ, self._link_port)
            if start.nodes > 1 and start.node_rank == 0:
                self._listen(start.port)
            self._launcher, self._is_cut_short = AnnouncedRanks(supervisor, self.command, start), False
        self._launcher.adopt(process)
        self._launchers |= self._launcher.around

    def _begin_launcher(self) -> None:
        supervisor, attempt = self.supervisor, self._launcher and self._launcher.attempt
        self._is_cut_short, self._born = supervisor.terminating, 0
        if attempt and attempt.start and attempt.finished:
            self._had_earlier_stage |= attempt.start.nodes > 1
            supervisor.complete_attempt()
        if attempt and not attempt.ended:
            supervisor.end_attempt()

    def _listen(self, port: int | None = None) -> int:
        """Without a port any will do, because torchrun publishes it. Returns 0 if there is no listener."""
        if self._listener and port in (None, self._listener.port):
            return self._listener.port
        if self._listener:
            waiting.within(0, self._listener.close)
        problem = None
        for candidate in [port] if port else [self._link_port or 0, 0]:
            try:
                self._listener = Listener(self.supervisor.peers.accept, candidate)
                return self._listener.port
            except OSError as error:
                self._listener, problem = None, error
        console.say(f"no job link, because this pod cannot listen ({problem}); each pod drains alone")
        return 0

    # A drain. The lock is not held, except in `final_outcome`.

    def before_drain(self) -> None:
        with self.supervisor.lock:
            self._adopt_silent_ranks()
        if self._launcher:
            self._launcher.hold()

    def _adopt_silent_ranks(self) -> None:
        self.supervisor.workers.collect()
        is_torchrun = isinstance(self._launcher, Torchrun) and self._launcher.is_connected
        if self.supervisor.terminating and not (is_torchrun or self.supervisor.history.current.running):
            for process in announced.silent_ranks():
                if process not in self._launchers and not _is_launcher(process):
                    self._adopt(process)
                    if not ranks.has_our_module(process):
                        console.say(
                            f"warning: pid {process.pid} runs without our module: is PYTHONPATH reset?"
                        )

    def offspring(self) -> list[Process]:
        pids = {worker.pid for worker in self.supervisor.history.current.running}
        tree = command.processes()

        def is_orphan(process: Process) -> bool:
            is_adopted = process.parent == os.getpid() and process.pid != self.command.pid
            return is_adopted and 0 < self._born <= process.started and process not in self._launchers

        roots = [each for each in tree if each.pid in pids or is_orphan(each)]
        return list(dict.fromkeys([*roots, *proc.descendants([each.pid for each in roots], tree)]))

    def after_drain(self) -> None:
        supervisor, launcher = self.supervisor, self._launcher
        with supervisor.lock:
            has_finished = bool(launcher and launcher.attempt and launcher.attempt.finished)
            if launcher and has_finished:
                launcher.release()
        if not has_finished:
            self.train_again()
        elif supervisor.terminating:
            self._let_finish()
        if self.command.status is not None:
            supervisor.leave("the command's end")  # It has ended during the drain, and was not started again.

    def train_again(self) -> None:
        """Another pod is leaving, so this one starts its ranks again and they wait for the replacement."""
        supervisor, launcher = self.supervisor, self._launcher
        while supervisor.folder.age(protocol.POD_GOING) is not None and not supervisor.terminating:
            time.sleep(_PERIOD)  # It is this pod that leaves, once the user's preStop hook has ended.
        with supervisor.lock:
            if supervisor.terminating or launcher is None:
                return
            supervisor.stop_attempt("is starting its ranks again")
            supervisor.end_attempt()
            if isinstance(launcher, Torchrun) and launcher.was_signalled:
                launcher.restart()
                return
            console.say("this pod stays: starting again, and waiting for the other pods")
            supervisor.report("ready", "waiting for the other pods")
            self._is_rejoining = True
            # A replacement runs its command from the top, so it would not meet us in a later stage.
            if not self._had_earlier_stage and launcher.restart():
                return
            self.command.was_stopped = True
        self._end_command(supervisor.config.drain_timeout)
        with supervisor.lock:
            if not supervisor.terminating:
                self._launcher, self._had_earlier_stage = None, False
                self.command.start_again()

    def _train_again_soon(self) -> None:
        threading.Thread(target=self.train_again, name="hyperpod-graceful-restart", daemon=True).start()

    def _let_finish(self) -> None:
        """Training has reached its end, so the commands after it may run for as long as they do any work."""
        activity = leftovers.Activity()
        while self.command.status is None and not self._is_cut_short:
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
                is_own and attempt.finished and not self._is_cut_short and (self.command.status or 0) >= 0
            )
        if self._unprotected and outcome.name == "idle" and not is_own:
            return Outcome("interrupted", INTERRUPTED_CODE, f"nothing was saved: {self._unprotected}")
        own_code = self.command.exit_code if is_own else None
        return decisions.final_outcome(
            outcome, decisions.Ending(own_code, attempt.stopped, self._missed_deadline)
        )

    def close(self, seconds: float) -> None:
        termination = self.supervisor.termination
        if termination and termination.drains:
            self._end_command(seconds)

    def _end_command(self, seconds: float) -> None:
        launcher = self._launcher
        told = [launcher.connection.pid] if isinstance(launcher, Torchrun) and launcher.is_connected else []
        with self.supervisor.lock:
            self.command.stop(spared=told)
            if launcher:
                launcher.leave(max(0.0, seconds - _CLOSING_SECONDS))
        self.command.sweep(seconds, awaited=told)


def _is_launcher(process: Process) -> bool:
    words = process.arguments()[:4]
    return any(os.path.basename(word) in (*programs.LAUNCHERS, "torch.distributed.run") for word in words)
