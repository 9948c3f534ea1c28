"""The agent's workers as a whole: what they start with, whether they are protected, and their drain."""

import contextlib
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from .. import console, protocol
from ..config import PatchConfig
from ..core import failures, protection
from ..core.history import POST_TRAIN, TRAIN, History, Worker
from ..links.ranks import RankConnection, RankServer
from ..processes import proc, stacks
from ..processes.drain import Drain
from ..processes.reaper import WorkerReaper
from ..processes.worker_tree import WorkerTree
from ..protocol import Protection, Risk
from ..rank.boot import pythonpath_for
from .loops import Loops
from .peers import Peers

# Scripts set their handlers once they have loaded, so a missing one is reported only after this long.
_FIRST_LOOK_SECONDS = 45.0
_LOOK_SECONDS = 30.0
_LOADING_SECONDS = 600.0  # a script that has imported a supported framework may load a model for this long


class Workers:
    """`on_change` is called with the lock held, after anything that the agent's report may show."""

    def __init__(
        self,
        config: PatchConfig,
        history: History,
        lock: "threading.RLock",
        peers: Peers,
        on_change: Callable[[], None],
    ) -> None:
        self.reaper = WorkerReaper(history, lock, on_change)
        self.loops = Loops(config, history.current, peers)
        self._config, self._history, self._lock, self._peers = config, history, lock, peers
        self._on_change = on_change
        self._run_id = config.run_id or str(uuid.uuid4())
        self._server: RankServer | None = None
        self._stacks: stacks.Stacks | None = None
        self._protection: Protection | None = None
        self._spawned_at = self._looked_at = 0.0

    @property
    def protection(self) -> Protection | None:
        return self.loops.protection or self._protection

    def new_attempt(self) -> None:
        self._protection = self.protection
        self.loops = Loops(self._config, self._history.current, self._peers)

    @contextlib.contextmanager
    def spawning(self, stage: str, in_process_restart: bool) -> Iterator[None]:
        """Workers that start within this load our module for ranks."""
        self.reaper.before_spawn()
        self._spawned_at = self._looked_at = time.monotonic()
        if self._config.checkpoint and in_process_restart:
            self.loops.warn(Risk("checkpoint: auto is off, because --inprocess-restart keeps its own state"))
        added = self._variables(self._config.checkpoint and stage == TRAIN and not in_process_restart)
        before = {name: os.environ[name] for name in added if name in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
            os.environ.update(before)

    def look_for_handlers(self) -> None:
        """The early warning for ranks that are in no loop of ours."""
        attempt, now, loops = self._history.current, time.monotonic(), self.loops
        first_look = _LOADING_SECONDS if self._config.checkpoint and loops.imported else _FIRST_LOOK_SECONDS
        due = now - self._spawned_at >= first_look and now - self._looked_at >= min(first_look, _LOOK_SECONDS)
        if not (due and attempt.start and attempt.stage == TRAIN and self._history.training):
            return
        if loops.protection or attempt.notice:
            return
        self._looked_at, before, number = now, self._protection, self._config.drain_signal
        found = [rank for tree in self._trees(attempt.running) for rank in tree.ranks]
        handles = all(rank.catches(number) or rank.ignores(number) for rank in found)
        self._protection = protection.outside_loop(
            self._config, handles, loops.imported, attempt.start.nodes, loops.risks.values()
        )
        if self._protection != before:
            for warning in set(self._protection.warnings) - loops.risks.keys():
                console.say(f"{'warning' if self._protection.protected else 'not protected'}: {warning}")
            self._on_change()

    def show_stacks(self, trees: list[WorkerTree] | None = None) -> None:
        attempt, named = self._history.current, {}
        trees = trees or self._trees(attempt.running)
        found = self._stacks.collect([rank for tree in trees for rank in tree.ranks]) if self._stacks else {}
        for tree in trees:
            for rank in filter(found.__contains__, tree.ranks):
                number = failures.global_rank(attempt, tree.worker)
                alone = number is not None and len(tree.ranks) == 1
                named[f"rank {number}" if alone else f"pid {rank.pid}"] = tree.worker.last_lines = found[rank]
        stacks.show(named)

    def drain(
        self, number: signal.Signals, deadline: Callable[[], float], announce: Callable[[str], None]
    ) -> None:
        """The caller does not hold the lock. `announce` gets a few words on what was done."""
        attempt, loops = self._history.current, self.loops
        with self._lock:
            self.reaper.collect()
            running = [worker for worker in attempt.running if not worker.missed_deadline]
            drain = Drain(running, self.reaper, number, loops.in_loop)
            attempt.drain_began = attempt.drain_began or (time.monotonic() if running else None)
            what = "letting the post-train script finish"
            if attempt.stage != POST_TRAIN:
                what = self._begin(drain, number, len(running))
        if running:
            announce(what)
        drain.finish(deadline, self.show_stacks)
        with self._lock:
            loops.send_signal, attempt.drain_ended = None, time.monotonic()
            if any(worker.asked_to_save for worker in attempt.workers):
                # A script that was held around a rank has not run its later commands.
                held = [tree.worker for tree in drain.trees if not tree.is_direct]
                for worker in attempt.workers:
                    worker.ran_to_end = worker not in held and loops.ran_to_end(worker)
                if loops.protection and loops.protection.by != "loop":
                    attempt.not_saved = attempt.not_saved or self._peers.broken or "the save did not finish"
            self._on_change()

    def _begin(self, drain: Drain, number: signal.Signals, running: int) -> str:
        def send_signal(worker: Worker, pid: int) -> None:
            drain.signal(worker, [process] if (process := proc.find(pid)) else [])

        attempt, signalled = self._history.current, drain.begin()
        if signalled or not (running or attempt.finished):
            self._peers.tell(outsider=f"pod {self._config.pod} has a rank that is not in a training loop")
        self.loops.send_signal = send_signal
        self.loops.pass_on_news()
        if not signalled and any(worker.asked_to_save for worker in attempt.workers):
            return f"asked {running} workers to finish their step and save"
        return f"sent {number.name} to {running} of the {attempt.stage} workers"

    def _trees(self, workers: list[Worker]) -> list[WorkerTree]:
        return Drain(workers, self.reaper, self._config.drain_signal, self.loops.in_loop).trees

    def _variables(self, checkpoint: bool) -> dict[str, str]:
        try:
            self._server = self._server or RankServer(self._on_message)
            self._stacks = self._stacks or stacks.Stacks()
        except OSError as error:
            console.say(f"the workers run without our module, because it could not reach us ({error})")
            return {}
        return {
            "PYTHONPATH": pythonpath_for(os.environ),
            protocol.RANK_SOCKET: self._server.name,
            protocol.STACKS: self._stacks.path,
            protocol.RUN_ID: self._run_id,
            protocol.CHECKPOINT: "auto" if checkpoint else "off",
        }

    def _on_message(self, connection: RankConnection, message: object) -> None:
        with self._lock:
            self.loops.on_message(connection, message)
            self._on_change()
