"""The parent's side of one torchrun: turns its questions into attempts, and answers when it may go on."""

import signal
import time
from collections.abc import Callable

from .... import console, waiting
from ....core import failures
from ....core.attempt import Attempt, AttemptState, Start
from ....core.worker import Worker
from ....links.ranks import RankConnection
from ....processes import proc
from ....protocol import rank_link
from ....supervisor.supervisor import Supervisor
from .. import command, decisions
from ..launcher import Launcher
from . import messages

RESIZE = "a change of size"

_SPAWN_SECONDS = 5.0
_FIRST_ANSWER_SECONDS = 2.0


class Torchrun(Launcher):
    """`listen` gives the job link's port, and `train_again` ends an attempt that cannot complete."""

    def __init__(
        self,
        supervisor: Supervisor,
        connection: RankConnection,
        listen: Callable[[], int],
        train_again: Callable[[], None],
        is_rejoining: bool,
    ) -> None:
        self.pid, self.connection = connection.pid, connection
        self.is_connected, self.has_left = True, False
        self._supervisor, self._listen, self._train_again = supervisor, listen, train_again
        self._is_rejoining, self._follows_failure = is_rejoining, False
        self._port = 0
        self._is_spawning = self._is_released = False
        self._question: messages.Workers | None = None  # The one that we have not answered yet.
        self._codes: dict[int, int | None] = {}  # By pid, as torchrun has reported them.

    def on_message(self, connection: RankConnection, message: object) -> None:
        if connection is not self.connection:
            if isinstance(message, rank_link.Announce) and self._is_spawning:
                self._adopt_early(connection.pid, message)
            return
        match message:
            case None:
                self.is_connected = self._is_spawning = False
            case messages.Launching():
                self._port = self._listen() if message.most_nodes > 1 else 0
                self._supervisor.report("ready", "waiting for the rendezvous")
                self._go_unless_terminating()
            case messages.RendezvousFailed():
                if decisions.joins_again(message.error, self._is_rejoining, self._follows_failure):
                    console.say("the rendezvous has ended before all pods had come; joining it again")
                    self.restart()
                else:
                    self._go_unless_terminating()
            case messages.Starting():
                self._on_starting(message)
            case messages.Workers():
                self._on_workers(message)
            case messages.Signalled():
                self._on_signalled(message.name)

    def hold(self) -> None:
        """torchrun is held by the answers that it does not get."""
        self.connection.send(messages.Draining())
        waiting.until(lambda: not self._is_spawning, time.monotonic() + _SPAWN_SECONDS)
        if self.attempt and self.attempt.start and self.attempt.start.nodes > 1:
            # In an attempt's first moments the other pods are still connecting, and must hear of the drain.
            time.sleep(max(0.0, self.attempt.began + _FIRST_ANSWER_SECONDS - time.monotonic()))

    def release(self) -> None:
        self._is_released = True
        self._answer()

    def restart(self) -> bool:
        if not self._supervisor.terminating:
            self._order_to_leave(not self.was_signalled, self._supervisor.config.drain_timeout)
        return self.is_connected

    def leave(self, seconds: float) -> None:
        self._order_to_leave(False, seconds)

    def _order_to_leave(self, restart: bool, seconds: float) -> None:
        self.has_left = True
        self.connection.send(messages.Leave(restart, seconds))

    def _go(self) -> None:
        if self.has_left:
            return  # It may still be serving its store, and must do nothing else.
        attempts = self._supervisor.history.attempts
        number = attempts[-1].start.number + 1 if attempts and attempts[-1].start else 0
        self.connection.send(messages.Go(number, self._port))

    def _go_unless_terminating(self) -> None:
        if not self._supervisor.terminating:
            self._go()

    def _on_starting(self, told: messages.Starting) -> None:
        supervisor = self._supervisor
        if supervisor.terminating:
            return
        supervisor.begin_attempt(Start(told.number, told.nodes, told.node_rank, told.master, told.port))
        self.attempt, self._codes = supervisor.history.current, {}
        self._is_spawning, self._is_released, self._follows_failure = True, False, False
        self._go()

    def _adopt_early(self, pid: int, announce: rank_link.Announce) -> None:
        """The first worker can announce itself while torchrun is still starting the last."""
        chain = [*(each.pid for each in command.ancestors(pid)), pid]
        if self.pid in chain[:-1] and announce.local_rank is not None:
            self._adopt(chain[chain.index(self.pid) + 1], announce.local_rank, announce.rank)

    def _adopt(self, pid: int, local_rank: int, rank: int | None) -> None:
        if pid in self._codes:
            return
        codes, process = self._codes, proc.find(pid)
        codes[pid] = None

        def poll() -> int | None:
            if codes[pid] is not None or not process:
                return codes[pid]
            code = process.exit_code()  # A held torchrun reaps nobody.
            is_unknowable = code is None and not self.is_connected and not process.alive()
            return -signal.SIGKILL if is_unknowable else code

        self._supervisor.add_workers({Worker(local_rank, pid, rank=rank): poll})

    def _on_workers(self, question: messages.Workers) -> None:
        for each in question.workers:
            self._adopt(each.pid, each.local_rank, each.rank)
            self._codes[each.pid] = each.code
        if self._is_spawning and self.attempt and (start := self.attempt.start):
            self._is_spawning = False
            text = f"attempt {start.number} as node rank {start.node_rank}: train x{len(question.workers)}"
            self._supervisor.report("running", text)
        self._question = question
        self._supervisor.catch_up()
        self._answer()

    def _answer(self) -> None:
        supervisor, attempt, question = self._supervisor, self.attempt, self._question
        if question is None or attempt is None:
            return
        if not self._is_released and self._is_held(attempt, question.next_step):
            return
        if question.next_step != "monitor" and not attempt.stopped:
            self._before_stop(attempt)
        elif attempt.stopped and not attempt.running:
            supervisor.end_attempt()
            self.attempt = None
        self._question = None
        self._go()

    def _is_held(self, attempt: Attempt, next_step: str) -> bool:
        """May begin a drain or a restart, which then decides what torchrun does next."""
        supervisor, peers = self._supervisor, self._supervisor.peers
        if attempt.state is not AttemptState.RUNNING:
            return True
        # Nodes also wait at the rendezvous when one has restarted after a failure, and then nothing can save.
        if next_step == "resize" and not (peers.fault or peers.unreachable):
            supervisor.notify(RESIZE)
        if attempt.notice and next_step != "monitor" and not failures.root_cause(attempt):
            supervisor.drain_gang(attempt.notice)
            if attempt.state is AttemptState.RUNNING and not supervisor.terminating:
                self._train_again()  # The workers have all exited, perhaps with 0, but have not finished.
            return True
        return supervisor.draining

    def _before_stop(self, attempt: Attempt) -> None:
        supervisor, self._is_released = self._supervisor, True
        if attempt.finished:
            supervisor.complete_attempt()
            supervisor.report("completed", f"{len(attempt.workers)} workers finished")
            return
        for worker in attempt.running:
            worker.signalled(signal.SIGTERM)
            worker.signalled(signal.SIGKILL)
        self._follows_failure = bool(supervisor.peers.fault)
        supervisor.stop_attempt("is stopping its workers")
        supervisor.report(
            "faulted" if self._follows_failure else "stopping", "torchrun is stopping its workers"
        )

    def _on_signalled(self, name: str) -> None:
        """It may be meant for torchrun alone, as by `timeout`, so the scripts around it are left alone."""
        self.was_signalled = True
        self._supervisor.notify(f"{name} to torchrun")
        self._supervisor.drain_gang(f"{name} to torchrun")
        if not self._supervisor.draining:
            self.restart()
