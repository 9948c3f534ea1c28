"""The parent's side of the agent: when it may touch its workers, and what a /stop becomes."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ... import log, waiting
from ...core import failures
from ...core.attempt import POST_TRAIN, PRE_TRAIN, Event, Fault, Start, link_port
from ...core.history import HOOK_SECONDS
from ...core.outcome import decide
from ...links.ranks import RankConnection
from ...processes import logs
from ...protocol.rank_link import StartupWarning
from ...supervisor.supervisor import Supervisor
from ..launcher import ConnectedLauncher, Launcher
from . import messages
from .messages import Go

# A /stop kills the workers, so it is held: SIGTERM, or with `gang` a notice, may be just behind it.
_STOP_HOLD_SECONDS = 0.3
_GANG_STOP_HOLD_SECONDS = 1.0
_ROLL_CALL_SECONDS = 1.7  # The hub decides within one second, and recovery may be delayed by two.
# The training operator may hold `faulted` against the node, so a healthy pod waits this long for /stop.
_AWAIT_STOP_SECONDS = 30.0
_PERIOD = 0.02


def follow(supervisor: Supervisor, connection: RankConnection, _train_again: Callable[[], None]) -> Launcher:
    supervisor.report("loading", "the agent has started, with the patch")
    return Agent(supervisor, connection)


class Agent(ConnectedLauncher):
    questions, is_resident = messages.QUESTIONS, True

    def __init__(self, supervisor: Supervisor, connection: RankConnection) -> None:
        super().__init__(supervisor, connection)
        self._history = supervisor.history
        self._state, self._in_process_restart = "init", False
        self._spared_sessions: set[int] = set()
        self._closed = threading.Event()

    def on_termination(self) -> None:
        self.connection.send(messages.Terminating())

    def hold(self) -> None:
        self.await_workers()
        self.connection.send(messages.Draining())

    def say_last(self, closing_line: str) -> bool:
        """So the line reaches the `tee` behind the agent, and comes after all that the workers wrote."""
        seconds = self._supervisor.seconds_to_close()
        self.connection.send(messages.Close(closing_line, seconds))
        waiting.until(
            lambda: self._closed.is_set() or not self.is_connected, time.monotonic() + seconds + 1, 0.001
        )
        return self._closed.is_set()

    def withholds_result(self) -> bool:
        """Whether the agent is to go on saying `running`, although workers have exited."""
        attempt = self._history.current
        exits = [worker.exited_at for worker in attempt.workers if worker.code is not None]
        # At a /stop, in-process restart must know of dead workers, or it would wait for them to pause.
        must_know = self._in_process_restart and self._state == "stopping"
        if must_know or not exits or not attempt.start or attempt.stopped or attempt.ended:
            return False
        since = self._history.clock() - max(*exits, attempt.times.get(Event.DRAIN_ENDED, 0.0))
        if attempt.notice:
            return since < _AWAIT_STOP_SECONDS and not failures.first_failed_worker(attempt)
        # The user's preStop hook may have ended them, and then the pod is about to be marked as going.
        return self._supervisor.hook_expected and attempt.stage != POST_TRAIN and since < HOOK_SECONDS

    def _on_question(self, asker: RankConnection, question: object) -> None:
        answer = Go()
        match question:
            case messages.Constructed():
                self._on_constructed(question)
            case messages.StateChanged():
                answer = self._on_state(question)
            case messages.Spawning():
                with self._worker_access():
                    self._is_spawning = True
            case messages.Spawned():
                with self._supervisor.lock:
                    self._adopt(question.workers, question.stage, question.is_last_stage)
                    self._report()
            case messages.Exited():
                self._note_exits(question.workers, first=question.pid)
            case messages.Monitoring():
                answer = self._on_monitoring(question)
            case messages.Stopping():
                self._on_stopping(question)
            case messages.Signalling():
                answer = self._on_signalling(question)
            case messages.Terminated():
                self._supervisor.terminate(question.cause)
            case messages.Closed():
                self._closed.set()
            case _:
                return
        asker.send(answer)

    @contextlib.contextmanager
    def _worker_access(self) -> Iterator[None]:
        """Holds the lock once no drain or survivors' save is under way. In a termination that is never."""
        while True:
            with self._supervisor.lock:
                self._supervisor.catch_up()
                if not (self._supervisor.draining or self._supervisor.ranks.survivors.are_saving):
                    yield
                    return
            time.sleep(_PERIOD)

    def _on_constructed(self, told: messages.Constructed) -> None:
        supervisor = self._supervisor
        with supervisor.lock:
            self._state, self._in_process_restart = told.state, told.in_process_restart
            supervisor.local_ranks, supervisor.nproc_per_node = told.ranks, told.nproc_per_node
            supervisor.can_drain_together = not told.in_process_restart  # It needs the other pods' ranks.
            if supervisor.config.checkpoint and told.in_process_restart:
                why = "checkpoint: auto is off, because --inprocess-restart keeps its own state"
                supervisor.protection.warn(StartupWarning(why))
            if told.in_process_restart and not supervisor.terminating:
                self._report()

    def _on_state(self, told: messages.StateChanged) -> Go:
        supervisor = self._supervisor
        with supervisor.lock:
            if supervisor.terminating:
                return Go(withhold=True)
            supervisor.catch_up()
            attempt, self._state, asked = self._history.current, told.state, told.start
            match told.state:
                case "running":
                    port = link_port(supervisor.config.link_port, asked.master_port)
                    start = Start(asked.fault_count, asked.nodes, asked.node_rank, asked.master, port)
                    supervisor.begin_attempt(start, keep_workers=self._in_process_restart)
                case "completed":
                    supervisor.complete_attempt()
                    supervisor.note_completion()
                case "faulted":
                    self._on_fault(told.reason or "unhealthy workers", told.message)
                case "stopping":
                    attempt.interrupt("/stop")
                case _ if attempt.stopped:
                    supervisor.end_attempt()
            self._report()
        return Go()

    def _on_fault(self, reason: str, message: str) -> None:
        if is_log_rule := reason.startswith("Log"):  # A fixed sentence precedes the lines that matched.
            message = message[max(0, message.find("{")) :]
        first = self._history.current.workers[:1]  # Log rules read only local rank 0.
        lines = logs.last_lines(path for worker in first for path in worker.logs)
        text = ": ".join(filter(None, [reason, message]))
        self._supervisor.fail_attempt(Fault("the agent", text, is_log_rule, lines))
        if reason.startswith("LogHang"):
            self._supervisor.workers.show_stacks()

    def _on_monitoring(self, told: messages.Monitoring) -> Go:
        self._note_exits(told.workers)
        with self._worker_access():
            attempt = self._history.current
            is_blameless = not failures.first_failed_worker(attempt)
            return Go(self.withholds_result(), attempt.abort_reason if is_blameless else None)

    def _on_stopping(self, told: messages.Stopping) -> None:
        """A /stop becomes a drain if the ranks can save. The agent then kills whatever is left."""
        if self._history.current.training:
            self._hold_stop(told.graceful, told.timeout)
            self._supervisor.await_survivors()
        with self._worker_access():
            self._supervisor.stop_attempt("was told to /stop")
            # What was spared must go before another attempt, which needs the GPUs.
            sessions, self._spared_sessions = self._spared_sessions, set()
            for process in self._supervisor.workload.offspring() if sessions else ():
                if process.session in sessions:
                    process.send(signal.SIGKILL)

    def _hold_stop(self, graceful: bool, timeout: float) -> None:
        supervisor, began = self._supervisor, time.monotonic()
        peers, attempt = supervisor.peers, self._history.current
        with supervisor.lock:
            calls_roll = supervisor.is_gang and not graceful
            if graceful and supervisor.ranks.in_loop and not peers.fault:
                supervisor.drain_gang("a graceful /stop", signal.SIGUSR1, timeout)
            peers.tell(stop_seen=calls_roll)

        def decided() -> bool:
            hold = _ROLL_CALL_SECONDS
            if not calls_roll or peers.fault:
                hold = _STOP_HOLD_SECONDS
            elif peers.job.roll_call == "failed" or peers.unreachable:
                hold = _GANG_STOP_HOLD_SECONDS  # The operator's notice may still come.
            drains = supervisor.draining or Event.DRAIN_BEGAN in attempt.times
            return drains or time.monotonic() - began >= hold

        waiting.until(decided, math.inf)
        log.debug("a /stop was held for %.1fs; draining: %s", time.monotonic() - began, supervisor.draining)

    def _on_signalling(self, told: messages.Signalling) -> Go:
        """What workers that succeeded have left running may be an upload, so the agent must not kill it."""
        self._note_exits(told.workers)
        with self._worker_access():
            attempt = self._history.current
            for worker in attempt.workers:
                if worker.pid in told.pids:
                    worker.signalled(told.number)
            succeeded = all(each.code == 0 for each in attempt.workers) and attempt.stage != PRE_TRAIN
            if spare := succeeded and not attempt.stopped:
                self._spared_sessions.update(told.pids)
            return Go(spare=spare)

    def _report(self) -> None:
        """Tells the sidecar the agent's state, with a few words for its timeline."""
        state, attempt = self._state, self._history.current
        text = {"ready": "waiting for /start", "stopping": "told to /stop"}.get(state, "starting its workers")
        if state == "running" and attempt.start:
            where = f"attempt {attempt.start.number} as node rank {attempt.start.node_rank}"
            text = f"{where}: {attempt.stage} x{len(attempt.workers)}" if attempt.stage else where
        elif state in ("completed", "faulted"):
            outcome = decide(attempt)
            text = outcome.detail if outcome.name == "failed" else attempt.abort_reason or outcome.detail
        self._supervisor.report(state, text)
