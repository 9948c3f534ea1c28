"""Runs `rehearse` as its users do."""

import subprocess

import psutil

from tests.support.agent import CLI, ENVIRONMENT, training_environ
from tests.support.ranks import FRAMEWORKS, OFFLINE, SCRIPTS

SCRIPT = SCRIPTS / "rehearsed.py"


def rehearse(folder, *words, environment=ENVIRONMENT):
    environ = {**training_environ(folder, environment), **OFFLINE}
    del environ["NNODES"]
    command = [CLI, "rehearse", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environ, cwd=folder, text=True, **pipes) as process:
        try:
            output = process.communicate(timeout=280)
        finally:
            for left in processes_in(folder) if process.poll() is None else []:
                left.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def rehearse_script(folder, *options, launcher="hyperpodrun", ranks=1, fault="none"):
    job = (launcher, f"--nproc_per_node={ranks}", SCRIPT, fault)
    return rehearse(folder, *options, "--", *job, environment=FRAMEWORKS)


def processes_in(folder):
    """Those that a rehearsal in this folder has started."""
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("HOME") == str(folder)]
