"""A pod in the test's own process: the real supervisor, platform and links, with shells for workers."""

import os
import signal
import subprocess
import threading
from concurrent.futures import Future
from dataclasses import replace

from hyperpod_graceful_patch import platforms
from hyperpod_graceful_patch.config import PatchConfig
from hyperpod_graceful_patch.core.attempt import TRAIN, Start
from hyperpod_graceful_patch.core.outcome import CommandEnd
from hyperpod_graceful_patch.core.worker import Worker
from hyperpod_graceful_patch.processes import proc
from hyperpod_graceful_patch.protocol import codec, rank_link, records
from hyperpod_graceful_patch.supervisor import shutdown
from hyperpod_graceful_patch.supervisor.supervisor import Supervisor
from hyperpod_graceful_patch.supervisor.workload import Workload
from tools.waiting import until

# Workers, as shell scripts. Each says when it is ready, and exits with the code that it reads.
OBEYS = 'echo; read code; exit "$code"'
SAVES = f"trap 'exit 0' TERM USR1; {OBEYS}"
IGNORES = f"trap '' TERM; {OBEYS}"


def soon(condition):
    return until(condition, "the condition", 20, 0.005)


class Pod(Workload):
    def __init__(self, folder, name="a", **settings):
        self.folder = folder / name
        self.folder.mkdir()
        paths = {"state": str(self.folder), "record": str(self.folder / "record")}
        config = replace(PatchConfig.read({}), **{"pod": name, "link_secret": "ours", **paths, **settings})
        self.supervisor = Supervisor(config, platforms.detect(config), self)
        self.processes, self.calls, self.skipped = [], [], 0.0
        clock = self.supervisor.history.clock
        self.supervisor.history.clock = lambda: clock() + self.skipped
        self.supervisor.platform.report = lambda state: setattr(self, "state", state)
        self.supervisor.report("ready", "")
        self._outcome = Future()
        threading.Thread(target=self._supervise, daemon=True).start()

    @property
    def port(self):
        return self.supervisor.peers.listen()

    # The workload's side.

    def command_end(self):
        return CommandEnd(is_resident=True)

    def close(self, closing_line):
        return True  # Printing the line would close the test's own output.

    def offspring(self):
        sessions = {process.pid for process in self.processes}
        return [each for each in proc.everything() if each.session in sessions]

    def before_drain(self):
        self.calls.append("before_drain")

    def after_drain(self):
        self.calls.append("after_drain")

    def _supervise(self):
        try:
            self._outcome.set_result(shutdown.run(self.supervisor))
        except Exception as error:
            self._outcome.set_exception(error)

    # The test's side.

    def begin(self, *scripts, hub=None, nodes=1, stage=TRAIN):
        """Node rank 1 names its hub."""
        start = (
            Start(0, 2, 1, "127.0.0.1", hub.port)
            if hub
            else Start(0, nodes, port=self.port if nodes > 1 else 0)
        )
        with self.supervisor.lock:
            self.supervisor.begin_attempt(start)
            polls = {}
            for local_rank, script in enumerate(scripts):
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
                process = subprocess.Popen(
                    ["sh", "-c", script], **pipes, cwd=self.folder, start_new_session=True
                )
                process.stdout.readline()
                self.processes.append(process)
                polls[Worker(local_rank, process.pid)] = process.poll
            self.supervisor.add_workers(polls, stage)
        return self

    def stop(self):
        """As a launcher does before it restarts."""
        with self.supervisor.lock:
            self.supervisor.stop_attempt("was stopped")
            for worker in self.attempt.running:
                worker.signalled(signal.SIGKILL)
                os.kill(worker.pid, signal.SIGKILL)
        soon(lambda: self.supervisor.workers.collect() or not self.attempt.running)
        with self.supervisor.lock:
            self.supervisor.end_attempt()
        return self

    @property
    def attempt(self):
        return self.supervisor.history.current

    def exits(self, local_rank, code):
        worker = self.attempt.workers[local_rank]
        next(each for each in self.processes if each.pid == worker.pid).stdin.write(b"%d\n" % code)
        soon(lambda: self.supervisor.workers.collect() or worker.code is not None)
        return self

    def rank(self, local_rank=0):
        return Rank(self.supervisor, self.attempt.workers[local_rank].pid)

    def terminate(self):
        self.supervisor.terminate("SIGTERM")
        return self

    def ends(self):
        outcome = self._outcome.result(20)
        return outcome.name, outcome.exit, outcome.detail

    @property
    def record(self):
        return codec.decode(records.OutcomeRecord, (self.folder / "record").read_bytes())

    def remove(self):
        self.supervisor.leave()
        for each in self.offspring():
            each.send(signal.SIGKILL)
        self.ends()
        if listener := self.supervisor.peers._listener:
            listener.close()
        for process in self.processes:
            process.communicate()


class Rank:
    """Speaks for a worker, in the place of its connection."""

    def __init__(self, supervisor, pid):
        self._supervisor, self.pid, self.heard = supervisor, pid, []

    def send(self, message):
        self.heard.append(message)

    def says(self, *messages):
        for message in messages:
            self._supervisor.on_rank_message(self, message)
        return self

    def trains(self, rank=0):
        return self.says(rank_link.Loop("training", "transformers", rank))

    def hears(self, message):
        soon(lambda: message in self.heard)
        return self
