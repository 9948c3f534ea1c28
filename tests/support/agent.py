"""Runs the real agent on this machine, with or without us, and plays its operator."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

import hyperpod_graceful_patch
from hyperpod_graceful.rehearsal.agent_api import AgentApi, free_port
from tests.support.closing import assert_clean_end
from tests.support.shapes import in_shape
from tools import toolchain
from tools.waiting import until

PROGRAMS = Path(__file__).parent / "programs"
WORKER = str(PROGRAMS / "worker.py")
CLI = str(Path(sys.executable).parent / "hyperpod-graceful")
ENVIRONMENT = os.environ.get("AGENT_ENVIRONMENT", "agent")
_NUMBERS = itertools.count()


def start_together(agents, **fields):
    """Sends /start to agents that have one port and a loopback address each. The first is node rank 0."""
    fields = {"master_addr": agents[0].api.host, "master_port": str(free_port()), **fields}
    for agent in agents:
        agent.reaches("ready")
    for rank, agent in enumerate(agents):
        agent.start(rank=rank, nnodes=len(agents), **fields)
    return agents


def _connections(process, status, port=None):
    with contextlib.suppress(psutil.NoSuchProcess):
        found = process.net_connections("tcp")
        return [each for each in found if each.status == status and port in (None, each.laddr.port)]
    return []


def changed_patch(folder, file, old, new):
    """The options of an Agent that runs under a copy of the patch, in which one text is replaced."""
    patch = shutil.copytree(Path(hyperpod_graceful_patch.__file__).parent, folder / "patch")
    text = (patch / file).read_text()
    assert old in text
    (patch / file).write_text(text.replace(old, new))
    return {"stock": True, "front": ["sh", str(patch / "launch.sh")]}


def training_environ(folder, environment=ENVIRONMENT):
    """A training environment: it holds the agent and torch, and nothing of ours."""
    return {
        "PATH": f"{toolchain.prefix(environment)}/bin:/usr/bin:/bin",
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "NNODES": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "LANG": "C.UTF-8",
    }


class Agent:
    """`shape` is a bash script, in which AGENT stands for the agent's command and ARGS for its options."""

    def __init__(
        self,
        folder,
        *words,
        ranks=2,
        shape=None,
        front=(),
        run=(),
        stock=False,
        env=None,
        cli=CLI,
        host="127.0.0.1",
        port=None,
        **more,
    ):
        self.folder, self.ranks, self.stock = Path(folder), ranks, stock
        self.api = AgentApi(port or free_port(), host)
        options = [
            *(f"--server-host={host}", f"--server-port={self.api.port}", f"--nproc_per_node={ranks}"),
            *("--rdzv-conf", f"resource_config_dir={folder}", *map(str, words)),
        ]
        command = ["hyperpodrun", *options]
        if shape:
            command = in_shape(shape.replace("PORT", str(self.api.port)), options)
        command = [*front, *command] if stock else [cli, "run", *run, "--", *front, *command]
        self._log = self.folder / f"agent-{self.api.port}-{next(_NUMBERS)}.log"
        # Everything that the agent starts inherits the mark, so none of it can hide.
        self._mark = str(self._log)
        environ = {**training_environ(folder, **more), "TEST_MARK": self._mark, **(env or {})}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environ, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def tail(self):
        """The log's end, without the noise of polling."""
        return "\n".join([line for line in self.log.splitlines() if "GET /status" not in line][-30:])

    def wait(self, condition, what, seconds=60):
        def met():
            exited = self.process.poll() is not None
            value = condition()
            assert value or not exited, f"exited with {self.process.returncode} before {what}:\n{self.tail}"
            return value

        return until(met, lambda: f"{what}:\n{self.tail}", seconds)

    def reaches(self, state):
        self.wait(lambda: self.api.state() == state, f"state {state}")
        return self

    def prints(self, text, times=1):
        self.wait(lambda: self.log.count(text) >= times, f"{times} x {text!r}")
        return self

    def start(self, **fields):
        assert self.reaches("ready").api.start(**fields) == 200
        return self

    def trains(self, **fields):
        before = self.log.count(": training")
        return self.start(**fields).prints(": training", before + self.ranks)

    def stop(self, **body):
        assert self.api.call("POST", "/stop", body or None)[0] == 200
        return self

    def terminate(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self

    def kill_worker(self):
        os.kill(self.worker_pids()[-1], signal.SIGKILL)
        return self

    def touch(self, name):
        (self.folder / name).touch()
        return self

    def exit_code(self, seconds=60):
        until(lambda: self.process.poll() is not None, lambda: f"the exit:\n{self.tail}", seconds, 0.002)
        return self.process.returncode

    def ends(self, outcome, code):
        """Ends cleanly, with the closing line last and no process left. Returns the line's detail."""
        actual = self.exit_code()
        detail = assert_clean_end(self.log, actual, outcome, code)
        assert "outcome=" in self.log.splitlines()[-1], self.tail
        assert self.processes() == []
        return detail

    @property
    def itself(self):
        """The agent's own process, which is below our parent unless it runs as stock."""
        (listener,) = [each for each in self.processes() if _connections(each, "LISTEN", self.api.port)]
        return listener

    @property
    def link_port(self):
        parent = psutil.Process(self.process.pid)
        return self.wait(lambda: _connections(parent, "LISTEN"), "the job link's listener")[-1].laddr.port

    def is_linked_to(self, peers):
        parent = psutil.Process(self.process.pid)
        self.wait(lambda: len(_connections(parent, "ESTABLISHED")) == peers, f"a link to {peers} pod(s)")
        return self

    def has_workers(self):
        return any("LOCAL_RANK" in process.info["environ"] for process in self.processes())

    def worker_pids(self):
        return [int(pid) for pid in re.findall(r"training as pid (\d+)", self.log)]

    def processes(self):
        found = psutil.process_iter(["environ", "cmdline"])
        return [p for p in found if (p.info["environ"] or {}).get("TEST_MARK") == self._mark]

    def close(self):
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
