"""Runs `rehearse` as its users do."""

import subprocess

import psutil

from tests.support import containers
from tests.support.agent import CLI, ENVIRONMENT, training_environ
from tests.support.ranks import FRAMEWORKS, OFFLINE, SCRIPTS

SCRIPT = SCRIPTS / "rehearsed.py"


# torchrun's default port is then free, whatever other tests run.
_PRIVATE_NETWORK = [
    "unshare",
    "-rn",
    "sh",
    "-c",
    'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"',
    "sh",
]


def rehearse(folder, *words, environment=ENVIRONMENT, private=False):
    environ = {**training_environ(folder, environment), **OFFLINE}
    del environ["NNODES"]
    command = [
        *(_PRIVATE_NETWORK if private and containers.available() else []),
        CLI,
        "rehearse",
        *map(str, words),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environ, cwd=folder, text=True, **pipes) as process:
        try:
            output = process.communicate(timeout=280)
        finally:
            for left in processes_in(folder) if process.poll() is None else []:
                left.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def rehearse_script(folder, *options, launcher="hyperpodrun", ranks=1, fault="none"):
    job = (launcher, *([] if launcher == "python" else [f"--nproc_per_node={ranks}"]), SCRIPT, fault)
    return rehearse(folder, *options, "--", *job, environment=FRAMEWORKS, private=True)


def processes_in(folder):
    """Those that a rehearsal in this folder has started."""
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("HOME") == str(folder)]
