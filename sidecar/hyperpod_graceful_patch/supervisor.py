"""Stands between the agent and its workers: follows the agent, and holds it still during a drain."""

import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import console, waiting
from .config import Config
from .crew import Crew
from .drain import Drain
from .history import POST_TRAIN, History, Start, Worker
from .link import Link, Message

# A /stop kills the workers. SIGTERM, or with `gang` a peer notice, may be only just behind it.
_STOP_HOLD_SECONDS = 0.3
_GANG_STOP_HOLD_SECONDS = 1.0
# Workers that in-process restart started ahead of /start have nothing to save.
_STANDBY_SECONDS = 1.0


class Supervisor:
    def __init__(self, config: Config, link: Link) -> None:
        self.config = config
        self.lock = threading.RLock()
        self.history = History()
        self.crew = Crew(self.history, self.lock)
        self.cause: str | None = None  # set once, when termination begins
        self.asked_at = 0.0
        self.stepped_aside = False
        self.next_start = Start()
        self.in_process = False
        self.facts: Message = {}  # known once the agent is constructed, and sent with every report
        self.closers: list[Callable[[], None]] = []  # stop the API server and flush the workers' logs
        self._link = link
        self._gang_draining = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def _gang(self) -> bool:
        return self.config.gang and not self.in_process  # which needs its peers' workers alive

    # From outside: signals, the API and the sidecar.

    def terminate(self, cause: str) -> None:
        """Takes no lock, so a signal handler may call it."""
        if self.cause is None and not self.stepped_aside:
            self.asked_at = time.monotonic()
            self.cause = cause
            self._wake.put(None)

    def on_signal(self, number: int, _frame: object = None) -> None:
        self.terminate(signal.Signals(number).name)

    def on_message(self, message: Message) -> None:
        if message.get("type") == "terminate":
            self.terminate("pod deletion")
        elif message.get("type") == "notice":
            self._on_notice(message["attempt"], message["why"], message["at"])

    def _on_notice(self, key: str, why: str, at: float) -> None:
        with self.lock:
            if self.cause and self.history.preempted:
                return  # our own drain has it in hand
            if not self.history.notified(key, why, at, time.time()):
                return
            if self._gang and self.history.training:
                self._gang_draining = True
                self._wake.put(None)
            self.report("notified", f"{why}: this attempt cannot complete")
        console.say(f"{why}: this attempt cannot complete")

    # From the agent's threads.

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lets the agent touch its workers: after a gang drain, and never once termination began."""
        while True:
            with self.lock:
                if self.cause is None and not self._gang_draining:
                    self.crew.collect()
                    yield
                    return
            time.sleep(0.02)

    def on_start(self) -> None:
        self.history.started(self.next_start, time.time())

    def before_stop(self) -> None:
        if self.history.training:
            hold = _GANG_STOP_HOLD_SECONDS if self._gang else _STOP_HOLD_SECONDS
            waiting.until(lambda: self.cause or self._gang_draining, time.monotonic() + hold)
        with self.turn():
            self.history.halted()

    def before_signal(self, workers: list[Worker], number: int) -> None:
        with self.turn():
            for worker in workers:
                if worker.code is None:
                    worker.signals.add(number)

    def report(self, state: str, text: str) -> None:
        self._link.send({"state": state, "text": text, **self.whereabouts(), **self.facts})

    def whereabouts(self) -> Message:
        start = self.history.latest.start if self.history.latest else None
        return {
            "rank": start.node_rank if start else None,
            "attempt": start.number if start else None,
            "training": self.history.preempted or self.history.training,
        }

    # On our own thread.

    def await_termination(self) -> str:
        while self.cause is None:
            self._wake.get()
            if self._gang_draining and self.cause is None:
                self._drain(f"{self.history.doomed}", time.monotonic() + self.config.drain_timeout)
                self._gang_draining = False
        return self.cause

    def drain_to_end(self, cause: str, deadline: float) -> None:
        with self.lock:
            self.crew.collect()
            self.history.terminated(cause)
        if self.history.current.start is None:
            deadline = min(deadline, time.monotonic() + _STANDBY_SECONDS)
        self._drain(cause, deadline)

    def _drain(self, cause: str, deadline: float) -> None:
        attempt = self.history.current
        if attempt.stage is None and self.history.latest is None:
            return  # there never was a worker
        with self.lock:
            self.crew.collect()
            running = [worker for worker in attempt.running if not worker.overdue]
            drain = Drain(running, self.crew.collect)
            if attempt.stage != POST_TRAIN:
                drain.send(self.config.drain_signal)
        if running:
            what = f"sent {self.config.drain_signal.name} to {len(running)} of the {attempt.stage} workers"
            what = "letting the post-train script finish" if attempt.stage == POST_TRAIN else what
            text = f"{cause}: {what}; waiting up to {max(0, deadline - time.monotonic()):.0f}s"
            self.report("draining", text)
            console.say(text)
        drain.finish(deadline)
