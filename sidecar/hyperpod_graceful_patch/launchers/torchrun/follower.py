"""The parent's side of one torchrun: turns its questions into attempts, and answers when it may go on."""

import re
import signal
import time
from collections.abc import Callable

from ... import console
from ...core import failures
from ...core.attempt import Attempt, AttemptState, Start
from ...links.ranks import RankConnection
from ...supervisor.supervisor import Supervisor
from ..launcher import ConnectedLauncher, Launcher
from . import messages

RESIZE = "a change of size"

_FIRST_ANSWER_SECONDS = 2.0
_TIMEOUT = re.compile(r"time ?out|timed out", re.IGNORECASE)
_CONNECTION_LOST = re.compile(
    r"failed to recv|broken pipe|connection (was )?(likely )?(closed|reset)", re.IGNORECASE
)


def follow(supervisor: Supervisor, connection: RankConnection, train_again: Callable[[], None]) -> Launcher:
    return Torchrun(supervisor, connection, train_again)


def joins_again(error: str, has_stayed: bool, follows_failure: bool) -> bool:
    """Whether torchrun starts afresh after that error of its rendezvous, rather than failing.

    A rendezvous whose host leaves or restarts drops its connections. Only a pod that has stayed for a
    replacement outlasts a timeout, since a first start that times out may be a mistake in the job.
    """
    if follows_failure or "RendezvousClosedError" in error:
        return False
    return bool(_CONNECTION_LOST.search(error) or (has_stayed and _TIMEOUT.search(error)))


class Torchrun(ConnectedLauncher):
    """`train_again` ends an attempt that cannot complete."""

    questions = messages.QUESTIONS

    def __init__(self, supervisor: Supervisor, connection: RankConnection, train_again: Callable[[], None]):
        super().__init__(supervisor, connection)
        self._train_again = train_again
        self._port = 0
        self._follows_failure = self._is_released = False
        self._asker = connection  # Its main thread asks one question at a time.
        self._question: messages.Workers | None = None  # The one that we have not answered yet.

    def _on_question(self, asker: RankConnection, question: object) -> None:
        supervisor = self._supervisor
        if isinstance(question, messages.Workers) and question.next_step != "monitor":
            self._note_exits(question.workers)
            supervisor.await_survivors(may_be_early=question.next_step == "stop")
        with supervisor.lock:
            if isinstance(question, messages.Signalled):
                asker.send(messages.Go())
                self._on_signalled(question.name)
            elif isinstance(question, self.questions):
                self._asker = asker
            match question:
                case messages.Launching():
                    self._port = supervisor.peers.listen() if question.most_nodes > 1 else 0
                    supervisor.report("ready", "waiting for the rendezvous")
                    self._go_unless_terminating()
                case messages.RendezvousFailed():
                    if joins_again(question.error, supervisor.has_stayed, self._follows_failure):
                        console.say("the rendezvous has ended before all pods had come; joining it again")
                        self.restart()
                    else:
                        self._go_unless_terminating()
                case messages.Starting():
                    self._on_starting(question)
                case messages.Workers():
                    self._on_workers(question)

    def hold(self) -> None:
        """torchrun is held by the answers that it does not get."""
        self.connection.send(messages.Draining())
        self.await_workers()
        if self.attempt and self.attempt.start and self.attempt.start.nodes > 1:
            # In an attempt's first moments the other pods are still connecting, and must hear of the drain.
            time.sleep(max(0.0, self.attempt.began + _FIRST_ANSWER_SECONDS - time.monotonic()))

    def release(self) -> None:
        self._is_released = True
        self._answer()

    def restart(self) -> bool:
        if not self._supervisor.terminating:
            self.leave(self._supervisor.config.drain_timeout, restart=not self.was_signalled)
        return self.is_connected

    def _go(self) -> None:
        if self.has_left:
            return  # It may still be serving its store, and must do nothing else.
        attempts = self._supervisor.history.attempts
        number = attempts[-1].start.number + 1 if attempts and attempts[-1].start else 0
        self._asker.send(messages.Go(number, self._port))

    def _go_unless_terminating(self) -> None:
        if not self._supervisor.terminating:
            self._go()

    def _on_starting(self, told: messages.Starting) -> None:
        supervisor = self._supervisor
        if supervisor.terminating:
            return
        supervisor.begin_attempt(Start(told.number, told.nodes, told.node_rank, told.master, told.port))
        self.attempt = supervisor.history.current
        self._is_spawning, self._is_released, self._follows_failure = True, False, False
        self._go()

    def _on_workers(self, question: messages.Workers) -> None:
        if self._is_spawning and self.attempt and (start := self.attempt.start):
            self._adopt(question.workers)
            text = f"attempt {start.number} as node rank {start.node_rank}: train x{len(question.workers)}"
            self._supervisor.report("running", text)
        self._note_exits(question.workers)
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
