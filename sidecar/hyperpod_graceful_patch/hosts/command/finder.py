"""Finds the launcher and the ranks within the command, from the messages that they send."""

import os
from collections.abc import Callable

from ... import console, waiting
from ...core.attempt import Event
from ...launchers import programs
from ...links.ranks import RankConnection
from ...processes import proc, ranks
from ...processes.proc import Process
from ...protocol import rank_link
from ...supervisor.supervisor import Supervisor
from . import announced, command, decisions
from .announced import AnnouncedRanks
from .command import Command
from .launcher import Launcher
from .listener import Listener
from .torchrun import messages
from .torchrun.follower import Torchrun


class Finder:
    """The caller holds the supervisor's lock.

    `take_charge` is called when training shows itself, and returns False if an agent is in charge.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        whole: Command,
        link_port: int | None,
        take_charge: Callable[[], bool],
        train_again: Callable[[], None],
    ) -> None:
        self.launcher: Launcher | None = None
        self.is_rejoining = False  # This pod has stayed for another's replacement.
        self.had_earlier_stage = False  # The command has finished a training run together with other pods.
        self.is_cut_short = False  # More training was about to begin while the command was left to finish.
        self.unprotected: str | None = None  # Why some ranks run as stock.
        self._supervisor, self._command, self._link_port = supervisor, whole, link_port
        self._take_charge, self._train_again = take_charge, train_again
        self._listener: Listener | None = None
        self._launchers: set[Process] = set()  # Their exceptions only repeat those of their ranks.
        self._lightning: set[Process] = set()
        self._born = 0  # The time, in the kernel's ticks, at which the attempt's first worker started.

    @property
    def torchrun(self) -> Torchrun | None:
        """The launcher, if it is a torchrun that is still there."""
        return self.launcher if isinstance(self.launcher, Torchrun) and self.launcher.is_connected else None

    def on_message(self, connection: RankConnection, message: object) -> None:
        sender = proc.find(connection.pid) if message else None
        if sender and not command.contains(sender):
            connection.hang_up()
            return
        if isinstance(message, messages.Launching):
            self._on_torchrun(connection)
        elif sender and not self._is_known(sender.pid):
            self._on_stranger(connection, sender, message)
        if launcher := self.launcher:
            launcher.on_message(connection, message)
        if not self._born and (workers := self._supervisor.history.current.workers):
            self._born = first.started if (first := proc.find(workers[0].pid)) else 0

    def _is_known(self, pid: int) -> bool:
        if ranks.worker_of(pid, self._supervisor.history.current.workers):
            return True
        torchrun = self.torchrun
        return bool(torchrun and torchrun.pid in [pid, *(each.pid for each in command.ancestors(pid))])

    def _on_torchrun(self, connection: RankConnection) -> None:
        supervisor, before = self._supervisor, self.torchrun
        supervisor.workers.collect()
        is_second = before and not before.has_left
        if is_second or supervisor.history.current.running or not self._take_charge():
            if self.launcher:
                console.say("not protected: a second launcher runs beside the first, and runs as stock")
            connection.hang_up()
            return
        self._launchers.update(command.ancestors(connection.pid), filter(None, [proc.find(connection.pid)]))
        self._begin_launcher()
        self.launcher = Torchrun(supervisor, connection, self._listen, self._train_again, self.is_rejoining)

    def _on_stranger(self, connection: RankConnection, process: Process, message: object) -> None:
        above = command.ancestors(process.pid)
        if message == rank_link.Imported("lightning"):
            self._lightning.add(process)
        elif self.torchrun:
            pass  # It belongs to a second launcher.
        elif announced.is_from_rank(message):
            # Lightning's first process starts the other ranks before it joins their group itself.
            is_started = isinstance(message, rank_link.Announce) and message.stage == "started"
            self._adopt(above[-1] if is_started and above and above[-1] in self._lightning else process)
        elif isinstance(message, rank_link.Raised) and process not in self._launchers:
            is_only_one = not self._supervisor.history.current.running
            if is_only_one and process.has_loaded("libtorch"):
                self._adopt(process)
        if isinstance(message, rank_link.Loop) and not self._is_known(process.pid):
            connection.hang_up()  # It runs as stock, and must not wait for our answers.

    def _adopt(self, process: Process) -> None:
        supervisor = self._supervisor
        supervisor.workers.collect()
        if not self._take_charge():
            return
        environ = process.environment()
        if remote := decisions.remote_launcher(environ):
            if not self.unprotected:
                self.unprotected = programs.out_of_reach(remote)
                console.say(f"not protected: {self.unprotected}; running as stock")
            return
        if Event.TERMINATED in supervisor.history.current.times:
            self.is_cut_short = True
            return
        if not (isinstance(self.launcher, AnnouncedRanks) and supervisor.history.current.running):
            self._begin_launcher()
            start = decisions.place(environ, self._link_port)
            if start.nodes > 1 and start.node_rank == 0:
                self._listen(start.port)
            self.launcher, self.is_cut_short = AnnouncedRanks(supervisor, self._command, start), False
        self.launcher.adopt(process)
        self._launchers |= self.launcher.around

    def _begin_launcher(self) -> None:
        supervisor, attempt = self._supervisor, self.launcher and self.launcher.attempt
        self.is_cut_short, self._born = supervisor.terminating, 0
        if attempt and attempt.start and attempt.finished:
            self.had_earlier_stage |= attempt.start.nodes > 1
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
                self._listener = Listener(self._supervisor.peers.accept, candidate)
                return self._listener.port
            except OSError as error:
                self._listener, problem = None, error
        console.say(f"no job link, because this pod cannot listen ({problem}); each pod drains alone")
        return 0

    def adopt_silent_ranks(self) -> None:
        """For a termination. After finished training a silent Python is more likely an upload or a merge."""
        self._supervisor.workers.collect()
        attempt = self._supervisor.history.current
        if self.torchrun or attempt.running or attempt.finished:
            return
        for process in announced.silent_ranks():
            if process not in self._launchers and not _is_launcher(process):
                self._adopt(process)
                if not ranks.has_our_module(process):
                    console.say(f"warning: pid {process.pid} runs without our module: is PYTHONPATH reset?")

    def offspring(self) -> list[Process]:
        pids = {worker.pid for worker in self._supervisor.history.current.running}
        tree = command.processes()

        def is_orphan(process: Process) -> bool:
            is_adopted = process.parent == os.getpid() and process.pid != self._command.pid
            return is_adopted and 0 < self._born <= process.started and process not in self._launchers

        roots = [each for each in tree if each.pid in pids or is_orphan(each)]
        return list(dict.fromkeys([*roots, *proc.descendants([each.pid for each in roots], tree)]))


def _is_launcher(process: Process) -> bool:
    words = process.arguments()[:4]
    return any(os.path.basename(word) in (*programs.LAUNCHERS, "torch.distributed.run") for word in words)
