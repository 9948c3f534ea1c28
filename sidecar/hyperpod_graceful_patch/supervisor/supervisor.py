"""Hears of all that can cause a drain, and keeps the peers and the sidecar informed of this pod's attempt."""

import math
import os
import queue
import signal
import threading
import time
from dataclasses import dataclass
from typing import Any

from .. import console, log, waiting
from ..config import PatchConfig
from ..core.attempt import TRAIN, AttemptState, Event, Fault, Start
from ..core.history import HOOK_SECONDS, History
from ..core.report import attempt_report
from ..core.worker import Worker
from ..links.ranks import RankConnection, RankServer
from ..platforms.platform import Platform
from ..protocol import rank_link, records, sidecar_link
from ..protocol.records import PodReport
from ..protocol.sidecar_link import AgentState, HookExpected, Notice, SaveNow, Terminate
from . import sigterm
from .peers import Peers
from .protection import ProtectionWatch
from .ranks import MESSAGE_KINDS, Ranks
from .workers import Poll, Workers
from .workload import Workload

_TICK_SECONDS = _NOTE_SECONDS = 1.0
_WATCH_SECONDS, _EARLY_SECONDS, _SUSPECT_SECONDS = 0.25, 1.0, 8.0
_CLOSING_SECONDS = 2.0  # Our own work may run this far past the deadline; the grace period leaves five.
_LEAST_SECONDS = 1.0  # Workers get this long even if the user's preStop hook has used up the timeout.


@dataclass(frozen=True)
class Termination:
    cause: str
    asked_at: float  # By the monotonic clock.
    drains: bool = True


@dataclass(frozen=True)
class DrainOrder:
    cause: str
    signal: signal.Signals
    deadline: float = math.inf  # A termination's own deadline applies as well.
    pod_stays: bool = False


class Supervisor:
    """Everything is changed under `lock`. Each section below says whether its callers hold it."""

    def __init__(self, config: PatchConfig, platform: Platform, workload: Workload) -> None:
        self.config, self.platform, self.workload = config, platform, workload
        self.lock = threading.RLock()
        self.history = History()
        self.peers = Peers(config, platform, self.history, self.lock, self._on_peer_news)
        self.protection = ProtectionWatch(config, self.history)
        self.ranks = Ranks(config, self.history, self.peers, self.protection)
        server = RankServer(lambda: (*MESSAGE_KINDS, *workload.message_kinds()), self.on_rank_message)
        self.workers = Workers(config, self.history, self.lock, server, self.publish)
        self.termination: Termination | None = None
        self.hook_expected = False  # The container has a preStop hook of the user's.
        self.has_stayed = False  # This pod has waited for another's replacement, or does so now.
        # The launcher sets these. The sidecar warns if it starts other ranks than the job asks for.
        self.can_drain_together = True
        self.local_ranks: int | None = None
        self.nproc_per_node: str | None = None
        self._stays_until = math.inf
        self._orders: queue.SimpleQueue[DrainOrder | None] = queue.SimpleQueue()
        self._reported: tuple[str, str] | None = None
        self._own_notice = f"the termination of {config.name}"

    # These take no lock, so that a signal handler may call them.

    @property
    def terminating(self) -> bool:
        return self.termination is not None

    @property
    def draining(self) -> bool:
        return self.terminating or self.history.current.state is AttemptState.DRAINING

    @property
    def was_terminated(self) -> bool:
        """As opposed to a command that has ended by itself."""
        return bool(self.termination and self.termination.drains)

    def terminate(self, cause: str, drains: bool = True) -> None:
        if not self.termination:
            self.termination = Termination(cause, time.monotonic(), drains)
            self.workload.on_termination()
            self._orders.put(None)

    def on_signal(self, number: int, _frame: object = None) -> None:
        self.terminate(signal.Signals(number).name)

    def leave(self) -> None:
        """The command has ended by itself, so there is nothing to drain."""
        self.terminate("the command's end", drains=False)

    def deadline(self) -> float:
        """The termination's deadline, counted from when the kubelet began to count. Infinite before one."""
        if self.termination is None:
            return math.inf
        asked_at, timeout = self.termination.asked_at, self.config.drain_timeout
        began = min(asked_at, time.monotonic() - (self.platform.going_for() or 0.0))
        deadline = min(began + timeout, self.platform.deadline())
        return max(deadline, asked_at + min(timeout, _LEAST_SECONDS))

    def seconds_to_close(self) -> float:
        return max(0.0, self.deadline() - time.monotonic()) + _CLOSING_SECONDS

    # These take the lock themselves.

    def open(self) -> None:
        self.platform.open(self.on_sidecar_message)
        if not self.config.expects_agent:  # The sidecar looks for an unpatched agent until it hears from us.
            self.report("loading", "the command has started")
        if self.config.checkpoint_on_failure:
            console.start_thread("watching for lost ranks", self._watch_for_losses)

    def await_survivors(self, may_be_early: bool = False) -> None:
        """Whoever would end the ranks waits here. A launcher may learn of a lost node before we do."""
        began = time.monotonic()

        def is_free() -> bool:
            with self.lock:
                survivors, waited = self.ranks.survivors, time.monotonic() - began
                patience = _SUSPECT_SECONDS if survivors.suspect else _EARLY_SECONDS * may_be_early
                return not (survivors.are_saving or (survivors.may_have_to_save and waited < patience))

        if self.config.checkpoint_on_failure:
            waiting.until(is_free, math.inf, 0.02)

    def _watch_for_losses(self) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            with self.lock, console.surviving("watching for lost ranks"):
                self.ranks.survivors.watch()

    def next_gang_drain(self) -> DrainOrder | None:
        """Waits for one, and keeps watch meanwhile. Returns None once the pod is terminating."""
        while not self.terminating:
            try:
                order = self._orders.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                with console.surviving("keeping watch"):
                    self.tick()
            else:
                return None if self.terminating else order
        return None

    def tick(self) -> None:
        with self.lock:
            self.catch_up()
            self._check_stay()
            if self.protection.is_due:
                trees = self.workers.trees(self.history.current.running, self.config.drain_signal, ())
                self.protection.look([rank for tree in trees for rank in tree.ranks])
                self.publish()

    def report(self, state: str, text: str) -> None:
        with self.lock:
            self._reported = state, text
            attempts = tuple(attempt_report(each, self.config.pod) for each in self.history.attempts)
            report = PodReport(state, attempts, self.protection.current, self.ranks.saves.results)
            fields = self.history.attempt_fields()
            sizes = self.local_ranks, self.nproc_per_node
            self.platform.report(AgentState(state, text, 0.0, *fields, *sizes, report))

    def note_completion(self) -> None:
        """Tells later starts of the run that it has completed. A volume that hangs holds nothing up."""

        def write(folders: list[str]) -> None:
            for folder in folders:
                with log.suppress(OSError), open(os.path.join(folder, records.COMPLETED_NOTE), "x"):
                    pass

        with self.lock:
            progress = self.history.current.progress
            folders, progress.finished_folders = progress.finished_folders, []
        if folders:
            waiting.within(_NOTE_SECONDS, lambda: write(folders))

    def request_save(self, request_id: str) -> None:
        """Has every rank of the job save at one step, and train on."""
        with self.lock:
            self.ranks.saves.request(request_id, bool(self.ranks.in_loop))
            self.publish()

    def on_sidecar_message(self, message: Terminate | Notice | SaveNow | HookExpected) -> None:
        log.debug("the sidecar says %s", message)
        with self.lock:
            match message:
                case Terminate():
                    self.terminate(message.cause)
                case HookExpected():
                    self.hook_expected = True
                case SaveNow():
                    self.request_save(message.id)
                case Notice() if self.history.is_current(message):
                    self.notify(message.why, suspended=message.attempt == sidecar_link.ANY_ATTEMPT)

    def _is_draining(self) -> bool:
        with self.lock:
            self.catch_up()
            return self.draining or self.ranks.survivors.are_saving

    def on_rank_message(self, connection: RankConnection, message: Any) -> None:
        self.workload.on_message(connection, message)
        if isinstance(message, rank_link.GotSigterm):
            connection.send(sigterm.answer(self.history, connection.pid, message, self._is_draining))
        with self.lock:
            self.ranks.on_message(connection, message)
            is_loss = message is None and self.peers.own.loss and not self.history.current.progress.loss
            if is_loss or (
                isinstance(message, MESSAGE_KINDS) and not isinstance(message, rank_link.Announce)
            ):
                self.publish()

    # The caller holds the lock: the life of an attempt.

    def begin_attempt(self, start: Start, keep_workers: bool = False) -> None:
        log.debug("an attempt begins: %s", start)
        self.history.started(start, time.time(), keep_workers)
        self.peers.join(self.history.current, start)
        self.protection.new_attempt()
        self.ranks = Ranks(self.config, self.history, self.peers, self.protection)
        self.peers.tell_health()

    def add_workers(self, polls: dict[Worker, Poll], stage: str = TRAIN, is_last_stage: bool = True) -> None:
        self.history.spawned(stage, is_last_stage, list(polls))
        self.workers.follow(polls)
        self.protection.workers_started()
        self.peers.tell_health()

    def complete_attempt(self) -> None:
        self.history.record(Event.COMPLETED, Event.ENDED)

    def fail_attempt(self, fault: Fault) -> None:
        self.history.faulted(fault)
        self.peers.tell_health()

    def stop_attempt(self, why: str) -> None:
        """The launcher is about to stop or replace the workers. `why` follows the pod's name."""
        log.debug("the attempt stops: pod %s %s", self.config.pod, why)
        self.history.stopped()
        self.peers.tell_cannot_save(why)
        if self.peers.link:
            self.peers.link.retire()
        self.publish()

    def end_attempt(self) -> None:
        self.history.record(Event.ENDED)
        self.publish()

    def publish(self) -> None:
        """Passes any change on to the peers, the ranks and the sidecar."""
        was_saving = self.ranks.survivors.are_saving
        self.ranks.survivors.name_failed_rank()  # Of a fault alone, the ranks of a drain would exit.
        self.peers.tell_health()
        self.ranks.pass_on_news()
        if self.ranks.survivors.are_saving and not was_saving:
            self.workload.on_loss()
        self._check_stay()
        if self._reported:
            self.report(*self._reported)

    def stay(self) -> None:
        """The ranks start again and wait for another pod's replacement, but not for ever."""
        console.say("this pod stays: starting again, and waiting for the other pods")
        self.report("ready", "waiting for the other pods")
        self.has_stayed = True
        self._stays_until = min(self._stays_until, self.history.clock() + self.config.stay_timeout)

    def _check_stay(self) -> None:
        if self._stays_until == math.inf or self.terminating:
            return
        attempt = self.history.current
        have_met = (
            self.peers.job.is_whole or self.ranks.in_loop or any(each.in_group for each in attempt.workers)
        )
        if have_met and not attempt.stopped:
            self._stays_until = math.inf
        elif self.history.clock() >= self._stays_until:
            self.history.gave_up = f"no replacement came within {self.config.stay_timeout:g}s"
            self.terminate("the stay timeout")

    # The caller holds the lock: the causes of a drain.

    @property
    def is_gang(self) -> bool:
        """Whether all pods drain when one does. Ranks in a loop of ours can only stop together."""
        return (self.config.gang or bool(self.ranks.in_loop)) and self.can_drain_together

    def catch_up(self) -> None:
        """Notes workers that have exited, and a preStop hook that may end them as if they had finished."""
        self.workers.collect()
        age, attempt = self.platform.going_for(), self.history.current
        if age is None or Event.TERMINATED in attempt.times:
            return
        # With no hook, SIGTERM is only a moment behind the sidecar's mark, and says the same.
        has_hook = self.hook_expected or age > HOOK_SECONDS or len(attempt.running) < len(attempt.workers)
        if has_hook and self.history.pod_going(self._own_notice, not self.peers.fault):
            self._spread_notice(is_new=not self.terminating, suspended=False)

    def notify(self, why: str, suspended: bool = False) -> None:
        """The attempt cannot complete. The other pods hear of it, and a gang drains."""
        if self.terminating and (self.history.training_at_termination or why == self._own_notice):
            return  # This pod's own drain covers it.
        self._spread_notice(self.history.notified(why, not self.peers.fault), suspended)

    def drain_gang(self, cause: str, number: signal.Signals | None = None, timeout: float = 0.0) -> None:
        """Drains the ranks while this pod stays. It gets at least the configured timeout."""
        attempt = self.history.current
        if attempt.state is AttemptState.RUNNING and attempt.training and not self.terminating:
            self.history.record(Event.DRAIN_BEGAN)
            deadline = time.monotonic() + max(timeout, self.config.drain_timeout)
            self._orders.put(DrainOrder(cause, number or self.config.drain_signal, deadline, pod_stays=True))

    def announce_termination(self, cause: str) -> None:
        self.catch_up()
        if self.history.current.under_way and not self.history.current.ended:
            self.peers.tell(notice=self.peers.own.notice or self._own_notice)
        self.history.terminated(cause)

    def _spread_notice(self, is_new: bool, suspended: bool) -> None:
        why = self.history.current.abort_reason
        if why is None:
            return
        if is_new:
            self.report("notified", f"{why}: this attempt cannot complete")
            console.say(f"{why}: this attempt cannot complete")
        self.peers.tell(notice=why, suspended=suspended or self.peers.own.suspended)
        if (suspended or self.is_gang) and not self.peers.fault:
            self.drain_gang(why)

    def _on_peer_news(self) -> None:
        job = self.peers.job
        log.debug("the job link says %s", job)
        if job.roll_call == "open":
            self.workers.collect()  # The answer must not miss a worker that has just died.
            self.peers.tell(present=True)
        if job.notice:
            self.notify(job.notice, job.suspended)
        self.publish()
