"""A user's folder on a Slurm cluster of the test's own, and the jobs that are submitted there."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from hyperpod_graceful.rehearsal.agent_api import free_port
from hyperpod_graceful_patch.platforms.slurm.control import Control
from tests.support.agent import CLI, training_environ
from tests.support.ranks import FRAMEWORKS, OFFLINE
from tools.slurm.cluster import Cluster, Options
from tools.waiting import until

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples/preemption"

# How a script starts PROGRAM on two nodes.
SHAPES = {
    "torchrun": "srun torchrun --nnodes=2 --nproc_per_node=1 --rdzv_backend=c10d "
    "--rdzv_endpoint=$MASTER_ADDR:$MASTER_PORT --rdzv_id=$SLURM_JOB_ID PROGRAM",
    "tasks": "srun python PROGRAM",
}


def batch_script(*lines, directives="--nodes=2 --ntasks-per-node=1"):
    header = [
        "#!/bin/bash",
        f"#SBATCH {directives}",
        f"export MASTER_ADDR=localhost MASTER_PORT={free_port()}",
    ]
    return "\n".join([*header, *lines, ""])


def training(shape="tasks", program="counter.py", **options):
    """Its last line stands for the upload of the finished model."""
    return batch_script(SHAPES[shape].replace("PROGRAM", program), "echo published", **options)


def steps(log):
    return [int(step) for step in re.findall(r"^step (\d+)$", log, re.MULTILINE)]


def result(log):
    return re.findall(r"^weights (\w+)$", log, re.MULTILINE)


class Site:
    def __init__(self, **options):
        self._stack = contextlib.ExitStack()
        self.root = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (self.root / "cluster").mkdir()
        self.cluster = Cluster(self.root / "cluster", Options(**options))
        self._stack.callback(self.cluster.close)
        self.environ = training_environ(self.root, FRAMEWORKS) | OFFLINE | self.cluster.variables
        self.environ["PATH"] = f"{self.cluster.bin}:{self.environ['PATH']}"
        self.control, self.jobs, self._count = Control(self.environ), [], 0
        self.enter_new_folder()

    def __enter__(self):
        try:
            self.cluster.start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def enter_new_folder(self):
        # Nested, or a resume would take another folder for an earlier start of the same run.
        self._count += 1
        self.folder = self.root / str(self._count) / "a/b/c"
        self.folder.mkdir(parents=True)
        for program in (HERE / "counter.py", HERE / "loop.py", EXAMPLES / "checkpoints.py"):
            shutil.copy(program, self.folder)

    def run(self, *words, **options):
        options = {"env": self.environ, "cwd": self.folder, "timeout": 120, **options}
        return subprocess.run(words, capture_output=True, text=True, errors="surrogateescape", **options)

    def ours(self, *words, **options):
        return self.run(CLI, *words, **options)

    def submit(self, script, *words, stock=False, ours=()):
        (self.folder / "job.sbatch").write_text(script)
        done = self.run(
            *(["sbatch"] if stock else [CLI, "sbatch", *ours]), "--parsable", *words, "job.sbatch"
        )
        assert done.returncode == 0, done.stderr
        return self.job(done.stdout.strip())

    def job(self, name):
        self.jobs.append(Job(self, name))
        return self.jobs[-1]

    def slurm(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def preempt(self):
        """A job of the other partition takes every node, and ends at once."""
        nodes = f"--nodes={len(self.cluster.nodes)}"
        self.slurm("sbatch", "--partition=high", nodes, "--exclusive", "--output=/dev/null", "--wrap=true")

    def hurry(self):
        """From now on, a step takes no time."""
        (self.folder / "hurry").touch()

    def job_processes(self):
        """Our watchdog inherits none of the job's variables, but it has the job's folder."""
        found = psutil.process_iter(["cwd", "cmdline", "status"])
        alive = [
            each for each in found if each.info["status"] != psutil.STATUS_ZOMBIE and each.pid != os.getpid()
        ]
        return [each for each in alive if Path(each.info["cwd"] or "/").is_relative_to(self.folder)]

    def assert_nothing_is_left(self):
        until(
            lambda: not self.job_processes(),
            lambda: f"{[each.info for each in self.job_processes()]} to end",
            20,
        )
        assert not list(self.root.glob("hyperpod-graceful-*"))


class Job:
    def __init__(self, site, name):
        self.site, self.id, self.folder = site, name, site.folder

    @property
    def log(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    @property
    def state(self):
        return self.site.control.job(self.id)

    @property
    def status(self):
        done = self.site.ours("status", self.id, "-o", "json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def says(self, text, times=1, seconds=120):
        self._until(lambda: self.log.count(text) >= times, f"{text!r} {times} times", seconds)

    def trains(self, start=0, seconds=120):
        """Waits for two more steps in that start."""
        self._until(
            lambda: self.state.restarts == start and self.state.is_running, f"start {start}", seconds, 0.2
        )
        before = len(steps(self.log))
        self._until(lambda: len(steps(self.log)) >= before + 2, "two more steps", seconds)

    def ends(self, seconds=150):
        """Returns Slurm's state and the exit code."""

        def has_ended():
            state = self.state
            return state and not state.is_running and state.state not in ("PENDING", "COMPLETING")

        self._until(has_ended, "the job to end", seconds, 0.2)
        code = re.search(r" ExitCode=(\d+)", self.site.control.ask("show", "job", self.id))
        return self.state.state, int(code[1])

    def _until(self, condition, what, seconds, period=0.02):
        until(
            condition, lambda: f"{what}; job {self.id} is {self.state}:\n{self.log[-4000:]}", seconds, period
        )
