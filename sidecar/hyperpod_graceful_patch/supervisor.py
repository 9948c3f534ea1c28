"""Stands between the agent and its workers: follows the agent, and holds it still during a drain.

    LOADING ──constructed──▶ SERVING ◀──gang drain ends──┐
       │                        └──────gang notice──▶ GANG_DRAINING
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

from . import console, waiting
from .config import PatchConfig
from .core.history import POST_TRAIN, History, Start, Worker
from .links.sidecar import SidecarConnection
from .processes.drain import Drain
from .processes.reaper import WorkerReaper
from .protocol import AgentState, Notice, Terminate

# A /stop kills the workers, so it is held: SIGTERM, or with `gang` a notice, may be just behind it.
_STOP_HOLD_SECONDS = 0.3
_GANG_STOP_HOLD_SECONDS = 1.0
# Workers that in-process restart started ahead of /start have nothing to save.
_STANDBY_SECONDS = 1.0

Phase = enum.Enum("Phase", "LOADING SERVING GANG_DRAINING TERMINATING STOCK")


@dataclass(frozen=True)
class AgentInfo:
    ranks: int | None = None
    nproc_per_node: str | None = None
    in_process_restart: bool = False


class Supervisor:
    def __init__(self, config: PatchConfig, sidecar: SidecarConnection) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.history = History()
        self.reaper = WorkerReaper(self.history, self.lock)
        self.next_start = Start()
        self.closers: list[Callable[[], None]] = []  # they stop the API server and flush the workers' logs
        self._sidecar = sidecar
        self._agent_info = AgentInfo()
        self._phase = Phase.LOADING
        # Kept apart from _phase, so that a signal handler can set it in the middle of another transition.
        self._termination: tuple[str, float] | None = None
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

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
            self._termination = (cause, time.monotonic())
            self._wake.put(None)

    def on_signal(self, number: int, _frame: object = None) -> None:
        self.terminate(signal.Signals(number).name)

    # The thread of the sidecar's connection.

    def on_message(self, message: Terminate | Notice) -> None:
        if isinstance(message, Terminate):
            self.terminate("pod deletion")
            return
        with self.lock:
            if self.terminating and self.history.preempted:
                return  # this pod's own drain covers it
            if not self.history.notified(message.attempt, message.why, message.at, time.time()):
                return
            if self._gang and self.history.training:
                self._phase = Phase.GANG_DRAINING
                self._wake.put(None)
            self.report("notified", f"{message.why}: this attempt cannot complete")
        console.say(f"{message.why}: this attempt cannot complete")

    # The agent's own threads.

    def constructed(self, info: AgentInfo) -> None:
        self._agent_info, self._phase = info, Phase.SERVING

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
                if not self._draining:
                    self.reaper.collect()
                    yield
                    return
            time.sleep(0.02)

    def on_start(self) -> None:
        self.history.started(self.next_start, time.time())

    def before_stop(self) -> None:
        if self.history.training:
            hold = _GANG_STOP_HOLD_SECONDS if self._gang else _STOP_HOLD_SECONDS
            waiting.until(lambda: self._draining, time.monotonic() + hold)
        with self.worker_access():
            self.history.halted()

    def before_signal(self, workers: list[Worker], number: int) -> None:
        with self.worker_access():
            for worker in workers:
                if worker.code is None:
                    worker.signals.add(number)

    def report(self, state: str, text: str) -> None:
        info = self._agent_info
        fields = self.history.attempt_fields()
        self._sidecar.send(AgentState(state, text, 0.0, *fields, info.ranks, info.nproc_per_node))

    # The shutdown thread.

    def await_termination(self) -> tuple[str, float]:
        """Runs gang drains meanwhile. Returns the cause, and when it came by the monotonic clock."""
        while self._termination is None:
            self._wake.get()
            if self.phase is Phase.GANG_DRAINING:
                self._drain(f"{self.history.abort_reason}", time.monotonic() + self.config.drain_timeout)
                self._phase = Phase.SERVING
        return self._termination

    def drain_to_end(self, cause: str, deadline: float) -> None:
        with self.lock:
            self.reaper.collect()
            self.history.terminated(cause)
        if self.history.current.start is None:
            deadline = min(deadline, time.monotonic() + _STANDBY_SECONDS)
        self._drain(cause, deadline)

    def _drain(self, cause: str, deadline: float) -> None:
        attempt = self.history.current
        if attempt.stage is None and self.history.latest is None:
            return  # there never was a worker
        with self.lock:
            self.reaper.collect()
            running = [worker for worker in attempt.running if not worker.missed_deadline]
            drain = Drain(running, self.reaper.collect)
            if attempt.stage != POST_TRAIN:
                drain.send(self.config.drain_signal)
        if running:
            what = f"sent {self.config.drain_signal.name} to {len(running)} of the {attempt.stage} workers"
            what = "letting the post-train script finish" if attempt.stage == POST_TRAIN else what
            text = f"{cause}: {what}; waiting up to {max(0, deadline - time.monotonic()):.0f}s"
            self.report("draining", text)
            console.say(text)
        drain.finish(deadline)

    @property
    def _draining(self) -> bool:
        return self.phase in (Phase.GANG_DRAINING, Phase.TERMINATING)

    @property
    def _gang(self) -> bool:
        # In-process restart needs the workers of the other pods to stay alive.
        return self.config.gang and not self._agent_info.in_process_restart
