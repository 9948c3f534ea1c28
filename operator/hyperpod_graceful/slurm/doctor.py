"""The checks of `doctor` on a Slurm cluster."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from hyperpod_graceful.model.check_results import CheckResult
from hyperpod_graceful.slurm import submission
from hyperpod_graceful.slurm.lint import USUAL_KILL_WAIT
from hyperpod_graceful_patch import variables, waiting
from hyperpod_graceful_patch.platforms.slurm import environment, journal
from hyperpod_graceful_patch.platforms.slurm.control import Control
from hyperpod_graceful_patch.protocol.records import TAG

_MARK = "the task has a parent, and reaches our srun"
_PROBE = f"""\
import os, socket
os.environ[{variables.RANK_SOCKET!r}]
socket.create_connection((os.environ["SLURM_LAUNCH_NODE_IPADDR"], os.environ[{variables.STEP_PORT!r}]), 10)
print({_MARK!r})
"""


def checks(run_seconds: float | None) -> Iterator[tuple[str, CheckResult]]:
    """With `run_seconds`, a small job is submitted as well."""
    control = Control(os.environ)
    if missing := [
        each for each in ("sbatch", "srun", "scontrol") if not environment.real_program(each, os.environ)
    ]:
        yield "Slurm", CheckResult("fail", f"there is no {missing[0]} on PATH", "run this on a login node")
        return
    if not (version := control.config.get("SLURM_VERSION")):
        yield "Slurm", CheckResult("fail", "the controller does not answer", "check that `sinfo` works")
        return
    tracking = control.config.get("ProctrackType")
    yield "Slurm", CheckResult("ok", f"{version}, cluster {control.config.get('ClusterName')}, {tracking}")
    yield "KillWait", kill_wait(control.kill_wait)
    yield "preemption", preemption(control.ask("show", "partition", "--oneliner"), control.kill_wait)
    yield "installation", _installation()
    if run_seconds:
        yield "run", _run(control, run_seconds)


def kill_wait(seconds: int) -> CheckResult:
    detail = f"after scancel or a requeue, a job has {seconds}s to finish its step and save"
    if seconds >= USUAL_KILL_WAIT:
        return CheckResult("ok", detail)
    return CheckResult("warn", detail, "set KillWait in slurm.conf above the time of a step and a save")


def preemption(partitions: str, kill_wait: int) -> CheckResult:
    """`partitions` has a line for each, as scontrol gives them."""
    found = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines() if "=" in line]

    def those(mode: str) -> list[dict[str, str]]:
        return [each for each in found if mode in each.get("PreemptMode", "")]

    if cancelling := [each["PartitionName"] for each in those("CANCEL")]:
        detail = f"in {', '.join(cancelling)} a preempted job saves, but Slurm cancels it"
        return CheckResult(
            "warn", detail, "submit it again with the same --run-id, or set PreemptMode=REQUEUE"
        )
    times = [
        f"{each['PartitionName']} gives {int(each.get('GraceTime', 0)) + kill_wait}s"
        for each in those("REQUEUE")
    ]
    return CheckResult("ok", f"to save, {', '.join(times)}" if times else "no partition ends preempted jobs")


def _installation() -> CheckResult:
    places = list(dict.fromkeys([sys.prefix, os.path.dirname(os.path.realpath(sys.executable))]))
    if local := [each for each in places if re.match(r"/(tmp|var/tmp|dev/shm)/", each)]:
        return CheckResult("warn", f"{local[0]} is on this node alone", "install into your shared home")
    return CheckResult("ok", f"the nodes must see {' and '.join(places)}; --run tries that")


def _run(control: Control, seconds: float) -> CheckResult:
    home = journal.index(os.environ)
    os.makedirs(home, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as folder, tempfile.TemporaryFile() as answer:
        words = [
            "--parsable",
            "--job-name=hyperpod-graceful-doctor",
            "--time=5",
            f"--chdir={folder}",
            "--output=log",
        ]
        command = shlex.join(["srun", sys.executable, "-I", "-S", "-c", _PROBE])
        if submission.submit([*words, "--wrap", command], os.environ | {"XDG_STATE_HOME": folder}, answer):
            fix = "give the partition or account in SBATCH_PARTITION or SBATCH_ACCOUNT"
            return CheckResult("fail", "sbatch has refused a small job", fix)
        answer.seek(0)
        job = answer.read().decode().strip().partition(";")[0]

        def has_ended() -> bool:
            state = control.job(job)
            return bool(state and not state.is_running and state.state not in ("PENDING", "COMPLETING"))

        try:
            if not waiting.until(has_ended, time.monotonic() + seconds, 1.0):
                return CheckResult("fail", f"job {job} has not run within {seconds:g}s", "raise --timeout")
        finally:
            subprocess.run(
                [submission.real("scancel", os.environ), "--quiet", job], stderr=subprocess.DEVNULL
            )
        return _verdict(job, os.path.join(folder, "log"))


def _verdict(job: str, log: str) -> CheckResult:
    fix = "install into a home that the nodes share, and let them reach each other's ports"
    if not os.path.exists(log):
        return CheckResult("fail", f"job {job} has left no log, so its node may not see your home", fix)
    with open(log, errors="replace") as file:
        lines = file.read().splitlines()
    if _MARK in lines:
        return CheckResult("ok", f"in job {job} {_MARK}")
    said = [line for line in lines if "not protected" in line or not line.startswith((TAG, "srun:"))]
    return CheckResult(
        "fail", f"job {job} says: {min(said[::-1], key=lambda line: TAG not in line, default='nothing')}", fix
    )
