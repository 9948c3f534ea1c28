"""Stands between the agent and its workers: follows the agent, and holds it still during a drain.

    LOADING ──constructed──▶ SERVING ◀──the drain ends──┐
       │                        └──a notice, a resize──▶ GANG_DRAINING
       └──step_aside──▶ STOCK              any but STOCK ──terminate──▶ TERMINATING

Each section below names the threads that may call it. The history is changed only under `lock`.
"""

import enum
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import console, protocol, waiting
from .config import PatchConfig
from .coordination.peers import Peers
from .coordination.workers import Workers
from .core import failures
from .core.history import HOOK_SECONDS, History, Start, Worker
from .core.report import attempt_report
from .links.sidecar import SidecarConnection
from .processes.state_folder import StateFolder
from .protocol import AgentState, HookExpected, Notice, PodReport, SaveNow, Terminate

# A /stop kills the workers, so it is held: SIGTERM, or with `gang` a notice, may be just behind it.
_STOP_HOLD_SECONDS = 0.3
_GANG_STOP_HOLD_SECONDS = 1.0
_ROLL_CALL_SECONDS = 1.7  # the hub decides within one, and recovery may be delayed by two
_LEAST_SECONDS = 1.0  # workers get this long even if the user's preStop hook has used up the timeout
_STANDBY_SECONDS = 1.0  # workers that in-process restart started ahead of /start have nothing to save

Phase = enum.Enum("Phase", "LOADING SERVING GANG_DRAINING TERMINATING STOCK")


@dataclass(frozen=True)
class AgentInfo:
    ranks: int | None = None
    nproc_per_node: str | None = None
    in_process_restart: bool = False


@dataclass(frozen=True)
class Termination:
    cause: str
    asked_at: float  # by the monotonic clock


class Supervisor:
    def __init__(self, config: PatchConfig, sidecar: SidecarConnection, folder: StateFolder) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.history = History()
        self.peers = Peers(config, self.history, self.lock, self._on_news)
        self.workers = Workers(config, self.history, self.lock, self.peers, self._on_change)
        self.agent_info = AgentInfo()
        self.next_start = Start()
        self.closers: list[Callable[[], None]] = []  # they stop the API server and flush the workers' logs
        self._sidecar, self._folder = sidecar, folder
        self._phase = Phase.LOADING
        # Kept apart from _phase, so that a signal handler can set it in the middle of another transition.
        self._termination: Termination | None = None
        self._wake: queue.SimpleQueue[tuple[str, signal.Signals, float] | None] = queue.SimpleQueue()
        self._reported = ("loading", "")
        self._hook_expected = False
        self._own_notice = f"the termination of pod {config.pod}"

    # Any thread, and signal handlers: these take no lock.

    @property
    def phase(self) -> Phase:
        return Phase.TERMINATING if self._termination else self._phase

    @property
    def terminating(self) -> bool:
        return self.phase is Phase.TERMINATING

    @property
    def loading(self) -> bool:
        """True until the agent is constructed, even if termination has begun."""
        return self._phase is Phase.LOADING

    def terminate(self, cause: str) -> None:
        if self.phase not in (Phase.TERMINATING, Phase.STOCK):
            self._termination = Termination(cause, time.monotonic())
            self._wake.put(None)

    def on_signal(self, number: int, _frame: object = None) -> None:
        self.terminate(signal.Signals(number).name)

    # Any thread.

    def report(self, state: str, text: str) -> None:
        with self.lock:
            self._reported, info = (state, text), self.agent_info
            attempts = tuple(attempt_report(each, self.config.pod) for each in self.history.attempts)
            saves = tuple(self.workers.loops.saves.values())
            report = PodReport(state, attempts, self.workers.protection, saves)
            fields = self.history.attempt_fields()
            self._sidecar.send(AgentState(state, text, 0.0, *fields, info.ranks, info.nproc_per_node, report))

    # The threads of the links.

    def on_message(self, message: Terminate | Notice | SaveNow | HookExpected) -> None:
        with self.lock:
            match message:
                case Terminate():
                    self.terminate("pod deletion")
                case HookExpected():
                    self._hook_expected = True
                case SaveNow():
                    self.workers.loops.save_now(message.id)
                    self._on_change()
                case Notice() if self.history.is_current(message, time.time()):
                    self._notify(message.why, suspended=message.attempt == protocol.ANY_ATTEMPT)

    def _on_news(self) -> None:
        job = self.peers.job
        if job.roll_call == "open":
            self.workers.reaper.collect()  # the answer must not miss a worker that has just died
            self.peers.tell(present=True)
        if job.notice:
            self._notify(job.notice, job.suspended)
        self._on_change()

    def _on_change(self) -> None:
        self.peers.tell_health()
        self.workers.loops.pass_on_news()
        self.report(*self._reported)

    def _notify(self, why: str, suspended: bool = False, is_new: bool = False) -> None:
        history, attempt = self.history, self.history.current
        if self.terminating and (history.training_at_termination or why == self._own_notice):
            return  # this pod's own drain covers it
        if is_new or history.notified(why):
            attempt.preempted |= bool(history.training) and not self.peers.fault
            self.report("notified", f"{why}: this attempt cannot complete")
            console.say(f"{why}: this attempt cannot complete")
        if history.abort_reason:
            self.peers.tell(notice=attempt.notice, suspended=suspended or self.peers.own.suspended)
            if (suspended or self._gang) and not self.peers.fault:
                self._begin_gang_drain(f"{attempt.notice}", self.config.drain_signal, 0.0)

    def _begin_gang_drain(self, cause: str, number: signal.Signals, timeout: float) -> None:
        if self.phase is Phase.SERVING and self.history.training and not self.history.current.drain_began:
            self._phase = Phase.GANG_DRAINING
            self._wake.put((cause, number, time.monotonic() + max(timeout, self.config.drain_timeout)))

    # The agent's own threads.

    def constructed(self, info: AgentInfo) -> None:
        self.agent_info, self._phase = info, Phase.SERVING

    def step_aside(self) -> None:
        """Leaves the agent as stock. If termination came first, this never returns."""
        self._phase = Phase.STOCK
        if self.terminating:
            waiting.forever()

    @contextmanager
    def worker_access(self) -> Iterator[None]:
        """Lets the agent touch its workers. It waits out a gang drain, and for ever in a termination."""
        while True:
            with self.lock:
                self.notice_pod_going()
                if not self._draining:
                    self.workers.reaper.collect()
                    yield
                    return
            time.sleep(0.02)

    def notice_pod_going(self) -> None:
        """The user's preStop hook runs before SIGTERM, and may stop the workers as if they had finished."""
        age, attempt = self._folder.age(protocol.POD_GOING), self.history.current
        if age is None or attempt.terminated_at is not None:
            return
        # With no hook, SIGTERM is only a moment behind the sidecar's mark, and says the same.
        has_hook = self._hook_expected or age > HOOK_SECONDS or len(attempt.running) < len(attempt.workers)
        if has_hook and self.history.pod_going(self._own_notice):
            self._notify(self._own_notice, is_new=True)

    def withholds_result(self) -> bool:
        """Whether the agent is to see its workers as running, although some have exited."""
        attempt = self.history.current
        return self.history.withholds_result(self._hook_expected) and not (
            attempt.notice and failures.failed_workers(attempt)
        )

    def on_start(self) -> None:
        self.history.started(self.next_start, time.time())
        self.peers.join(self.history.current, self.next_start)
        self.workers.new_attempt()

    def before_stop(self, graceful: bool, timeout: float | None) -> None:
        if self.history.training:
            self._hold_stop(graceful, timeout)
        with self.worker_access():
            self.history.halted()
            self.peers.tell(outsider=self.peers.own.outsider or f"pod {self.config.pod} was told to /stop")
            self._on_change()

    def _hold_stop(self, graceful: bool, timeout: float | None) -> None:
        began, peers, attempt = time.monotonic(), self.peers, self.history.current
        asks = self._gang and not graceful
        with self.lock:
            if graceful and self.workers.loops.in_loop and not peers.fault:
                self._begin_gang_drain("a graceful /stop", signal.SIGUSR1, timeout or 0.0)
            peers.tell(stop_seen=asks)

        def decided() -> bool:
            hold = _ROLL_CALL_SECONDS
            if not asks or peers.fault:
                hold = _STOP_HOLD_SECONDS
            elif peers.job.roll_call == "failed" or peers.unreachable:
                hold = _GANG_STOP_HOLD_SECONDS  # the operator's notice may still come
            return self._draining or bool(attempt.drain_began) or time.monotonic() - began >= hold

        waiting.until(decided, float("inf"))

    def before_signal(self, workers: list[Worker], number: int) -> None:
        with self.worker_access():
            for worker in workers:
                if worker.code is None:
                    worker.signals.add(number)

    # The shutdown thread.

    def await_termination(self) -> Termination:
        """Runs gang drains meanwhile."""
        while self._termination is None:
            if (order := self._wake.get()) and not self.terminating:
                self._drain(*order)
                self._phase = Phase.SERVING
        return self._termination

    def deadline(self) -> float:
        """Of the termination, counted from when the kubelet began to count. Infinite before one."""
        if self._termination is None:
            return float("inf")
        asked_at, timeout = self._termination.asked_at, self.config.drain_timeout
        began = min(asked_at, time.monotonic() - (self._folder.age(protocol.POD_GOING) or 0.0))
        return max(began + timeout, asked_at + min(timeout, _LEAST_SECONDS))

    def drain_to_end(self, cause: str) -> None:
        with self.lock:
            self.workers.reaper.collect()
            attempt = self.history.current
            self.notice_pod_going()
            if attempt.under_way and not attempt.ended:
                self.peers.tell(notice=self.peers.own.notice or self._own_notice)
            self.history.terminated(cause)
        if attempt.stage or self.history.latest:  # otherwise there never was a worker
            limit = time.monotonic() + _STANDBY_SECONDS if attempt.start is None else float("inf")
            self._drain(cause, self.config.drain_signal, limit)
        with self.lock:
            self.history.ended()
            self._on_change()

    def _drain(self, cause: str, number: signal.Signals, limit: float) -> None:
        def deadline() -> float:
            return min(limit, self.deadline())  # a termination can come in the middle of a gang drain

        def announce(what: str) -> None:
            text = f"{cause}: {what}; waiting up to {max(0, deadline() - time.monotonic()):.0f}s"
            self.report("draining", text)
            console.say(text)

        self.workers.drain(number, deadline, announce)

    @property
    def _draining(self) -> bool:
        return self.phase in (Phase.GANG_DRAINING, Phase.TERMINATING)

    @property
    def _gang(self) -> bool:
        # Ranks in a loop of ours can only stop together. In-process restart needs the other pods' alive.
        together = self.config.gang or bool(self.workers.loops.in_loop)
        return together and not self.agent_info.in_process_restart
