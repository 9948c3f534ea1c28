"""Finds the launcher and the ranks within the command, from the messages that they send."""

import importlib
import os
from collections.abc import Callable

from .. import console, launchers, log
from ..core.attempt import Event
from ..launchers import hyperpod, programs
from ..launchers.launcher import ConnectedLauncher, Launcher
from ..launchers.plain import follower as plain
from ..launchers.plain import place
from ..links.ranks import RankConnection
from ..processes import command, proc, ranks
from ..processes.command import Command
from ..processes.proc import Process
from ..protocol import launcher_link, rank_link
from ..supervisor.supervisor import Supervisor


class Finder:
    def __init__(self, supervisor: Supervisor, whole: Command, train_again: Callable[[], None]) -> None:
        self.launcher: Launcher | None = None
        self.has_trained = False
        self.had_earlier_stage = False  # The command has finished a training run together with other pods.
        self.is_cut_short = False  # More training was about to begin while the command was left to finish.
        self.unprotected: str | None = None  # Why some ranks run as stock.
        self.unknown_launchers: set[Process] = set()  # Agents that the patch has left alone.
        self._supervisor, self._command, self._train_again = supervisor, whole, train_again
        self._launchers: set[Process] = set()  # Their exceptions only repeat those of their ranks.
        self._lightning: set[Process] = set()
        self._is_lone_task = False  # Only a rank's first messages tell its place.
        self._born = 0  # An orphan that is younger than this, in the kernel's ticks, is a worker's.

    @property
    def connected(self) -> ConnectedLauncher | None:
        """The launcher, if it has our hooks and is still there."""
        launcher = self.launcher
        return launcher if isinstance(launcher, ConnectedLauncher) and launcher.is_connected else None

    def message_kinds(self) -> tuple[type, ...]:
        return launcher_link.Hello, launcher_link.Unknown, *(self.launcher.questions if self.launcher else ())

    def on_message(self, connection: RankConnection, message: object) -> None:
        """It runs on the connection's own thread and without the lock, so a launcher may hold its asker."""
        sender, launcher = proc.find(connection.pid) if message else None, self.connected
        if sender and not command.contains(sender):
            connection.hang_up()
            return
        if launcher and launcher.pid != connection.pid:
            launcher.await_workers()  # The first worker can speak while its launcher still starts the last.
        with self._supervisor.lock:
            if sender and isinstance(message, launcher_link.Hello):
                self._on_hello(connection, sender, message.launcher)
            elif sender and isinstance(message, launcher_link.Unknown):
                self.unknown_launchers.add(sender)
                self._supervisor.report("unpatched", message.why)
                console.say(message.why)
            elif sender and not self._is_known(sender.pid):
                self._on_unknown_process(connection, sender, message)
        if current := self.launcher:
            current.on_message(connection, message)

    def stock_agents(self) -> list[Process]:
        return [each for each in command.processes() if self._is_stock_agent(each)]

    # The caller of each of the others holds the lock.

    def adopt_silent_ranks(self) -> None:
        """For a termination. After finished training a silent Python is more likely an upload or a merge."""
        self._supervisor.workers.collect()
        attempt = self._supervisor.history.current
        if self.connected or attempt.running or attempt.finished:
            return
        for process in plain.silent_ranks():
            if process not in self._launchers and not programs.is_launcher(process.arguments()):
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

    def _is_stock_agent(self, process: Process) -> bool:
        is_unpatched = not ranks.has_our_module(process) and hyperpod.is_agent(process)
        return process in self.unknown_launchers or is_unpatched

    def _is_known(self, pid: int) -> bool:
        if ranks.worker_of(pid, self._supervisor.history.current.workers):
            return True
        launcher = self.connected
        return bool(launcher and launcher.pid in [pid, *(each.pid for each in command.ancestors(pid))])

    def _on_hello(self, connection: RankConnection, process: Process, name: str) -> None:
        supervisor, before = self._supervisor, self.connected
        supervisor.workers.collect()
        if supervisor.terminating and self._command.was_stopped:
            connection.send(launcher_link.Leave(restart=False, seconds=0.0))
        elif (before and not before.has_left) or supervisor.history.current.running:
            console.say("not protected: a second launcher runs beside the first, and runs as stock")
            connection.hang_up()
        else:
            log.debug("pid %d is the launcher: %s", process.pid, name)
            self._launchers.update(command.ancestors(process.pid), [process])
            self._begin_launcher(born=proc.now())
            follower = importlib.import_module(f"{launchers.__name__}.{name}.follower")
            self.launcher = follower.follow(supervisor, connection, self._train_again)
            connection.send(launcher_link.Welcome())
            if supervisor.terminating:
                self.launcher.on_termination()

    def _on_unknown_process(self, connection: RankConnection, process: Process, message: object) -> None:
        above = command.ancestors(process.pid)
        if message == rank_link.Imported("lightning"):
            self._lightning.add(process)
        elif self.connected or any(map(self._is_stock_agent, [*above, process])):
            pass  # It belongs to a launcher that runs as stock.
        elif plain.is_from_rank(message):
            # Lightning's first process starts the other ranks before it joins their group itself.
            told = message if isinstance(message, rank_link.Announce) else None
            is_lightnings = told and told.stage == "started" and above and above[-1] in self._lightning
            self._adopt(above[-1] if is_lightnings else process, told)
        elif isinstance(message, rank_link.Raised) and process not in self._launchers:
            is_only_one = not self._supervisor.history.current.running
            if (
                is_only_one
                and process.has_loaded("libtorch")
                and not programs.is_launcher(process.arguments())
            ):
                self._adopt(process)
        if isinstance(message, rank_link.Loop | rank_link.Offer) and not self._is_known(process.pid):
            connection.hang_up()  # It runs as stock, and must not wait for our answers.

    def _adopt(self, process: Process, told: rank_link.Announce | None = None) -> None:
        supervisor, environ = self._supervisor, process.environment()
        supervisor.workers.collect()
        self.has_trained = True
        rank, world = (told.rank, told.world) if told else (None, None)
        start = supervisor.platform.place(environ, rank, world)
        start = start or place.of_rank(environ, supervisor.config.link_port)
        self._is_lone_task |= place.is_lone_task(environ, rank, world, start)
        if remote := "srun" if self._is_lone_task else place.remote_launcher(environ):
            if not self.unprotected:
                self.unprotected = programs.out_of_reach(remote)
                console.say(f"not protected: {self.unprotected}; running as stock")
            return
        if Event.TERMINATED in supervisor.history.current.times:
            self.is_cut_short = True
            return
        if not (isinstance(self.launcher, plain.PlainRanks) and supervisor.history.current.running):
            self._begin_launcher(born=process.started)
            self.launcher, self.is_cut_short = plain.PlainRanks(supervisor, self._command, start), False
        log.debug("pid %d is a rank", process.pid)
        self.launcher.adopt(process)
        self._launchers |= self.launcher.around

    def _begin_launcher(self, born: int) -> None:
        supervisor, attempt = self._supervisor, self.launcher and self.launcher.attempt
        self.has_trained, self.is_cut_short, self._born = True, supervisor.terminating, born
        if attempt and attempt.start and attempt.finished:
            self.had_earlier_stage |= attempt.start.nodes > 1
            supervisor.complete_attempt()
        if attempt and not attempt.ended:
            supervisor.end_attempt()
