"""Mistakes in how training is started."""

from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import SERVER_HOST
from hyperpod_graceful.command_line.programs import PYTHON, TORCHRUN
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.lint.finding import Finding, Level
from hyperpod_graceful.lint.groups import Group
from hyperpod_graceful.model.values import quoted


def check_launcher(group: Group) -> Iterator[Finding]:
    launch = group.launch
    if launch is None:
        return
    if launch.launcher == TORCHRUN:
        # In a pod of several containers, only its GPUs show that this one trains.
        trains = len(group.container_names) == 1 or group.gpus > 0
        level: Level = "error" if launch.certain and trains else "warning"
        cause = "torchrun starts no HyperPod agent, so the training operator cannot start or watch this job"
        fix = "replace torchrun with hyperpodrun, which takes the same options"
        yield Finding("torchrun-launcher", level, launch.path, cause, fix)
    elif launch.launcher == PYTHON:
        cause = "python runs one process and no HyperPod agent, unless the script starts hyperpodrun itself"
        fix = "start the script with hyperpodrun --nproc_per_node=N"
        yield Finding("bare-python", "warning", launch.path, cause, fix)
    elif launch.never_run:
        name = quoted(launch.never_run.text.replace(UNKNOWN, "$..."), 30)
        cause = f"{name} does not run after training, because hyperpodrun stays up until its pod is deleted"
        fix = "move it into a script and pass that as --post-train-script"
        yield Finding("command-after-agent", "warning", launch.never_run.path, cause, fix)


def check_address(group: Group) -> Iterator[Finding]:
    host = group.launch.options.values.get(SERVER_HOST) if group.launch else None
    if host and (host.text in ("localhost", "::1") or host.text.startswith("127.")):
        cause = "the agent listens on loopback only, but the training operator calls it at the pod's IP"
        yield Finding("agent-unreachable", "warning", host.path, cause, "leave --server-host out")
