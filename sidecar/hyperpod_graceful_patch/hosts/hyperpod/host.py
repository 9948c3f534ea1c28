"""The agent as a host: when it may touch its workers, what a /stop becomes, and how its process ends."""

import atexit
import contextlib
import math
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from ... import waiting
from ...config import PatchConfig
from ...core import failures
from ...core.attempt import POST_TRAIN, PRE_TRAIN, TRAIN, Event, Start
from ...core.history import HOOK_SECONDS
from ...core.worker import Worker
from ...processes import proc, shells
from ...processes.proc import Process
from ...processes.reaper import Reaper
from ...protocol.rank_link import StartupWarning
from ...supervisor import shutdown
from ...supervisor.host import Host
from ...supervisor.supervisor import Supervisor
from ...supervisor.workers import Poll

# A /stop kills the workers, so it is held: SIGTERM, or with `gang` a notice, may be just behind it.
_STOP_HOLD_SECONDS = 0.3
_GANG_STOP_HOLD_SECONDS = 1.0
_ROLL_CALL_SECONDS = 1.7  # The hub decides within one second, and recovery may be delayed by two.
# The training operator may hold `faulted` against the node, so a healthy pod waits this long for /stop.
_AWAIT_STOP_SECONDS = 30.0


class HyperPodHost(Host):
    def __init__(self, config: PatchConfig) -> None:
        self.supervisor = Supervisor(config, self)
        self.next_start = Start()
        self.in_process_restart = False
        self.closers: list[Callable[[], object]] = []  # They stop the API server and flush the workers' logs.
        self._history = self.supervisor.history
        self._reaper = Reaper(self.supervisor.lock, self.supervisor.workers.collect_first)
        self._agents_own: set[Process] | None = None  # Its children that are no workers, such as a `tee`.
        self._spared_sessions: set[int] = set()
        self._output_readers: list[Process] = []

    # The agent's own threads call these.

    @property
    def is_loading(self) -> bool:
        return self.ranks is None

    def constructed(self, ranks: int, in_process_restart: bool) -> None:
        self.nproc_per_node, self.ranks = os.environ.get("NPROC_PER_NODE"), ranks
        # In-process restart needs the other pods' ranks alive.
        self.in_process_restart, self.can_drain_together = in_process_restart, not in_process_restart

    @contextlib.contextmanager
    def worker_access(self) -> Iterator[None]:
        """Lets the agent touch its workers. It waits out a gang drain, and for ever in a termination."""
        while True:
            with self.supervisor.lock:
                self.supervisor.catch_up()
                if not self.supervisor.draining:
                    yield
                    return
            time.sleep(0.02)

    @contextlib.contextmanager
    def spawning(self, stage: str) -> Iterator[None]:
        """Workers that start within this load our module for ranks."""
        if self._agents_own is None:
            self._agents_own = _children()
            self._reaper.start()
        checkpoint = self.supervisor.config.checkpoint
        if checkpoint and self.in_process_restart:
            why = "checkpoint: auto is off, because --inprocess-restart keeps its own state"
            self.supervisor.protection.warn(StartupWarning(why))
        checkpoint = checkpoint and stage == TRAIN and not self.in_process_restart
        added = self.supervisor.workers.environment(os.environ, checkpoint)
        before = {name: os.environ[name] for name in added if name in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
            os.environ.update(before)

    def spawned(self, polls: dict[Worker, Poll], stage: str, is_last_stage: bool) -> None:
        if self._agents_own is not None and not self._history.current.stage:
            # With --run-path, starting the workers also starts multiprocessing's own servers.
            pids, session = {worker.pid for worker in polls}, os.getsid(0)
            self._agents_own |= {
                each for each in _children() if each.session == session and each.pid not in pids
            }
        self.supervisor.add_workers(polls, stage, is_last_stage)
        self._reaper.wake()

    def withholds_result(self) -> bool:
        """Whether the agent is to go on saying `running`, although workers have exited."""
        attempt = self._history.current
        exits = [worker.exited_at for worker in attempt.workers if worker.code is not None]
        if not exits or not attempt.start or attempt.stopped or attempt.ended:
            return False
        since = self._history.clock() - max(*exits, attempt.times.get(Event.DRAIN_ENDED, 0.0))
        if attempt.notice:
            return since < _AWAIT_STOP_SECONDS and not failures.first_failed_worker(attempt)
        # The user's preStop hook may have ended them, and then the pod is about to be marked as going.
        return self.supervisor.hook_expected and attempt.stage != POST_TRAIN and since < HOOK_SECONDS

    def before_stop(self, graceful: bool, timeout: float | None) -> None:
        """A /stop becomes a drain if the ranks can save. The agent then kills whatever is left."""
        if self._history.current.training:
            self._hold_stop(graceful, timeout)
        with self.worker_access():
            self.supervisor.stop_attempt("was told to /stop")

    def _hold_stop(self, graceful: bool, timeout: float | None) -> None:
        supervisor, began = self.supervisor, time.monotonic()
        peers, attempt = supervisor.peers, self._history.current
        with supervisor.lock:
            calls_roll = supervisor.is_gang and not graceful
            if graceful and supervisor.ranks.in_loop and not peers.fault:
                supervisor.drain_gang("a graceful /stop", signal.SIGUSR1, timeout or 0.0)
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

    def before_signal(self, workers: list[Worker], number: int) -> None:
        with self.worker_access():
            for worker in workers:
                worker.signalled(number)

    def spare(self, worker: Worker) -> bool:
        """Whether to keep the agent from killing what a worker that succeeded has left, such as an upload."""
        attempt = self._history.current
        succeeded = all(each.code == 0 for each in attempt.workers) and attempt.stage != PRE_TRAIN
        if spared := succeeded and not attempt.stopped:
            self._spared_sessions.add(worker.pid)
        return spared

    def kill_spared(self) -> None:
        """What was spared must go before another attempt, which needs the GPUs."""
        with self.supervisor.lock:
            sessions, self._spared_sessions = self._spared_sessions, set()
            for process in self.offspring() if sessions else ():
                if process.session in sessions:
                    process.send(signal.SIGKILL)

    # Our own thread calls these.

    def run(self) -> NoReturn:
        """Supervises until the pod is terminated. The agent's threads then wait in `worker_access`."""
        supervisor = self.supervisor
        try:
            outcome = shutdown.run(supervisor)
            entrypoint = proc.identified(supervisor.config.entrypoint)
            seconds = math.ceil(shutdown.seconds_to_close(supervisor))
            code = shells.stop_parent_shells(
                supervisor.folder, entrypoint, self._output_readers, outcome, seconds
            )
        except BaseException:
            traceback.print_exc()
            code = 1
        # Python's own shutdown would wait for the held threads, and spend half a second unloading torch.
        os._exit(code)

    def offspring(self) -> list[Process]:
        if self._agents_own is None:
            return []
        table = [process for process in proc.everything() if process not in self._agents_own]
        return proc.descendants([os.getpid()], table)

    def close(self, seconds: float) -> None:
        if self.closers:
            waiting.within(seconds, *self.closers)
            waiting.within(0.5, atexit._run_exitfuncs)
        # The readers must be found now, because the closing line closes our end of their pipe.
        self._output_readers = shells.output_readers() if self.supervisor.config.entrypoint else []


def _children() -> set[Process]:
    return {process for process in proc.everything() if process.parent == os.getpid()}
