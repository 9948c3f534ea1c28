"""Runs real training scripts in a fraction of a second: ranks are forked, and the test plays their agent."""

import collections
import contextlib
import difflib
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import uuid
from pathlib import Path

import hyperpod_graceful_patch
from hyperpod_graceful.rehearsal.agent_api import free_port
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.core import losses
from hyperpod_graceful_patch.protocol import codec, rank_link, records
from tests.support.agent import training_environ
from tools.waiting import until

SCRIPTS = Path(__file__).parent / "training"
FRAMEWORKS = os.environ.get("FRAMEWORKS_ENVIRONMENT", "frameworks")
FINE_TUNING = "fine-tuning" if FRAMEWORKS == "frameworks" else FRAMEWORKS
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
DRAIN = rank_link.SaveRequest("drain", stop=True)

_KINDS = (
    *(
        rank_link.Loop,
        rank_link.StartupWarning,
        rank_link.LogLine,
        rank_link.Offer,
        rank_link.Saved,
        rank_link.Declined,
    ),
    *(rank_link.Checked, rank_link.Fresh, records.Incident, rank_link.SaveDue),
    *(rank_link.Followed, rank_link.Rescued),
)
ON_FAILURE = {variables.CHECKPOINT_ON_FAILURE: "true"}
ALL_AGREE = "the weights, the optimizer and the learning rates agree"
RESTARTED = "the script starts again\n"
_NUMBERS = itertools.count()


def steps(log):
    # print writes the line's end by itself, and the agent may get in between.
    return [int(step) for step in re.findall(r"^step (\d+)(?:$|\[hyperpod|INFO)", log, re.MULTILINE)]


def lines(log, start):
    return [line for line in log.splitlines() if line.startswith(start)]


class ForkServer:
    """A Python of the training environment, started as the agent starts a worker."""

    def __init__(self, folder, *modules, environment=FRAMEWORKS):
        boot = Path(hyperpod_graceful_patch.__file__).parent / "boot"
        environ = {**training_environ(folder, environment), **OFFLINE, "PYTHONPATH": str(boot)}
        environ |= {variables.CHECKPOINT: "auto", variables.RANK_SOCKET: f"none-{uuid.uuid4()}"}
        self._process = subprocess.Popen(
            ["python", SCRIPTS / "fork_server.py", *modules],
            env=environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def fork(self, **request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


class Ranks:
    """One attempt. With `agent` false the ranks find none, and so run as they would without us."""

    def __init__(
        self,
        server,
        folder,
        *argv,
        world=2,
        run="run",
        events=None,
        agent=True,
        link=True,
        env=None,
        tells_of_loss=True,
    ):
        self.folder, self.world, self._link = Path(folder), world, link
        self._tells_of_loss = tells_of_loss
        self.messages, self.answered, self._restarts = [], [], 0
        self._private = self.folder / f"attempt-{next(_NUMBERS)}"
        self._private.mkdir()
        self._connections, self._offers = [], collections.defaultdict(list)
        self._lock, self._broken, self._readers = threading.RLock(), False, []
        name = f"test-{uuid.uuid4()}"
        self._listener = socket.socket(socket.AF_UNIX)
        if agent:
            self._listener.bind(f"\0{name}")
            self._listener.listen()
            threading.Thread(target=self._accept, daemon=True).start()
        environ = {variables.RANK_SOCKET: name, variables.RUN_ID: run, "TORCHELASTIC_RUN_ID": "none"}
        environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GROUP_RANK": "0"}
        environ |= {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)}
        environ |= {"EVENTS": json.dumps(events or {}), "GO": str(self._private), **(env or {})}
        for rank in range(world):
            server.fork(
                argv=[json.dumps(word) if isinstance(word, dict) else word for word in argv],
                env={**environ, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                cwd=self.folder / environ.get(f"CWD_{rank}", ""),
                log=self._private / "log",
                exit=self._private / f"exit-{rank}",
            )

    @property
    def pids(self):
        return [
            int((self._private / f"exit-{rank}.pid").read_text().split()[-1]) for rank in range(self.world)
        ]

    @property
    def restarts(self):
        return len((self._private / "exit-0.pid").read_text().split()) - 1

    @property
    def log(self):
        path = self._private / "log"
        return path.read_text() if path.exists() else ""

    @property
    def steps(self):
        return steps(self.log)

    def lines(self, start):
        return lines(self.log, start)

    def sent(self, kind):
        return [message for message in list(self.messages) if isinstance(message, kind)]

    @property
    def said(self):
        return list(dict.fromkeys(message.text for message in self.sent(rank_link.LogLine)))

    @property
    def risks(self):
        return {message.text: message.protected for message in self.sent(rank_link.StartupWarning)}

    @property
    def incidents(self):
        return list(dict.fromkeys((each.kind, each.text) for each in self.sent(records.Incident)))

    @property
    def verdicts(self):
        return {each.verdict for each in self.sent(rank_link.Checked)}

    @property
    def rescue(self):
        """How the survivors' save went, if there was one."""
        return next(iter(self.sent(rank_link.Rescued)), None)

    @property
    def saved(self):
        """The checkpoints that every rank has reported, as (step, reason)."""
        counts = collections.Counter(
            (m.checkpoint.step, m.checkpoint.reason) for m in self.sent(rank_link.Saved)
        )
        return [each for each, count in counts.items() if count >= self.world]

    def wait(self, condition, what):
        until(condition, lambda: f"{what}:\n{self.log[-3000:]}\n{self.messages[-8:]}", 120, 0.01)
        return self

    def paused(self, event, ranks=None):
        wanted = f"paused at {event}\n"
        self.wait(lambda: self.log.count(wanted) >= (ranks or self.world) or any(self._codes()), event)
        assert wanted in self.log, self.log
        return self

    def go(self, event):
        (self._private / f"go {event}").touch()
        return self

    def request(self, request=DRAIN):
        """Returns once every rank has said where it is."""
        self.wait(lambda: len({each.rank for each in self.sent(rank_link.Loop)}) == self.world, "the loop")
        assert not [text for text in self.risks if "error in hyperpod-graceful" in text], self.risks
        self.tell(request)
        if self.world == 1:  # It has nobody to tell, but a drain makes it claim its folder.
            return self.wait(
                lambda: any(self.folder.rglob("_hyperpod-graceful-*")) or any(self._codes()), "it"
            )
        return self.wait(lambda: f"position/{request.id}" in self.answered, "the positions")

    def drain_at(self, event):
        return self.paused(event).request().go(event).ends(143)

    def tell(self, message):
        with self._lock:
            self._broken = self._broken or isinstance(message, rank_link.Broken)
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.sendall(codec.encode_line(message))
        return self

    def ends(self, *codes):
        """One code stands for all ranks."""
        assert self.exit_codes() == list(codes) * (self.world // len(codes)), self.log[-4000:]
        return self

    def exited(self, rank):
        return self._codes()[rank]

    def freeze(self):
        """From now on no exchange is answered."""
        self._exchange = lambda *_: None
        return self

    def exit_codes(self):
        self.wait(lambda: None not in self._codes(), "the exits")
        self.wait(lambda: not any(reader.is_alive() for reader in self._readers), "the last messages")
        return self._codes()

    def close(self):
        for pid, code in zip(self.pids, self._codes(), strict=True):
            if code is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.exit_codes()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _codes(self):
        paths = [self._private / f"exit-{rank}" for rank in range(self.world)]
        texts = [path.read_text() if path.exists() else "" for path in paths]
        return [int(text) if text.endswith("\n") else None for text in texts]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                self._connections.append(connection)
                reader = threading.Thread(target=self._read, args=(connection,), daemon=True)
                reader.start()
                self._readers.append(reader)

    def _read(self, connection):
        state, followed, restarts = None, None, self._restarts
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as stream:
            for line in stream:
                message = codec.decode_line(line, *_KINDS)
                self.messages.append(message)
                if isinstance(message, rank_link.Loop):
                    state = message.state
                elif isinstance(message, rank_link.Followed):
                    followed = message
                elif isinstance(message, rank_link.SaveDue):
                    self._restarts += message.id.startswith(rank_link.RESTART)
                    self.tell(rank_link.SaveRequest(message.id, stop=False))
                elif isinstance(message, rank_link.Offer):
                    self._exchange(connection, message)
        if (
            followed
            and (followed.is_followed or state == "left")
            and self._tells_of_loss
            and not self._broken
        ):
            summary = losses.DIED if followed.is_followed else losses.FAILED
            self.tell(rank_link.Lost(rank_link.Loss("pod", 0, (followed.rank,), summary)))
        if state in ("training", "left") and restarts == self._restarts and self.world > 1:
            self.tell(rank_link.Broken("a rank has exited"))

    def _exchange(self, connection, offer):
        with self._lock:
            self._offers[offer.name].append((connection, offer.value))
            if self._link and len(self._offers[offer.name]) < offer.world:
                return
            offers = self._offers.pop(offer.name)
            values = tuple(sorted({value for _, value in offers})) if self._link else None
            for waiting, _ in offers:
                with contextlib.suppress(OSError):
                    waiting.sendall(codec.encode_line(rank_link.Exchanged(offer.name, values)))
            self.answered.append(offer.name)


@contextlib.contextmanager
def attempts(server, folder, script):
    """Gives a function that starts the script's ranks, and kills what is left of them in the end."""
    started = []

    def start(*words, **options):
        started.append(Ranks(server, folder, script, *words, **options))
        return started[-1]

    try:
        yield start
    finally:
        for each in started:
            each.close()


def drained(train, options, event, **more):
    """An attempt that is drained at that event. `train` is what `attempts` gives."""
    return train(options, events={event: "pause"}, **more).drain_at(event)


def undisturbed(train, folder, options, **more):
    """A whole run without us, which leaves no checkpoint for the next to find."""
    run = train(options, agent=False, **more).ends(0)
    shutil.rmtree(folder / "out", ignore_errors=True)
    return run


def assert_resumes_exactly(train, folder, words, moments, world):
    """A moment is an event at which the run is drained, or ("die", EVENT) for the loss of its node."""
    expected = train(*words, agent=False, world=world).ends(0)
    shutil.rmtree(folder / "out", ignore_errors=True)
    runs, seen = [], []
    for moment in [*moments, None]:
        if isinstance(moment, tuple):
            runs.append(train(*words, events={moment[1]: "die"}, world=world))
            assert -signal.SIGKILL in runs[-1].exit_codes(), runs[-1].log
        elif moment:
            runs.append(train(*words, events={moment: "pause"}, world=world).drain_at(moment))
        else:
            runs.append(train(*words, world=world).ends(0))
        shown = lines(runs[-1].log.rpartition(RESTARTED)[2], ("saw", "weights"))
        if len(runs) > 1 and isinstance(moments[len(runs) - 2], tuple):  # It repeats what was not saved.
            seen = seen[: len(seen) - _overlap(seen, shown)]
        seen += shown
    differences = list(difflib.unified_diff(expected.lines(("saw", "weights")), seen, n=1, lineterm=""))
    assert not differences, "\n".join([*differences[:14], *(line for run in runs for line in run.said)])
    for run, before in zip(runs[1:], moments, strict=True):
        # A node that dies before the step after a save has left no witness.
        verdicts = {
            each for each in run.verdicts if not (isinstance(before, tuple) and "has no witness" in each)
        }
        assert verdicts <= {"checked"} and (run.incidents, run.risks) == ([], {}), (run.said, run.risks)
    assert runs[-1].verdicts
    return runs


def _overlap(before, after):
    return max(count for count in range(len(before) + 1) if before[len(before) - count :] == after[:count])
