"""Mistakes in how training is started."""

from collections.abc import Iterator

from hyperpod_graceful.command_line.programs import PYTHON, TORCHRUN
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.lint.finding import Finding
from hyperpod_graceful.lint.groups import Group
from hyperpod_graceful.model.values import quoted


def check_launcher(group: Group) -> Iterator[Finding]:
    launch = group.launch
    if launch is None:
        return
    if launch.launcher == TORCHRUN:
        # Beside other containers, only its GPUs show that this is the one that trains.
        trains = len(group.container_names) == 1 or group.gpus > 0
        yield Finding(
            "torchrun-launcher",
            "error" if launch.certain and trains else "warning",
            launch.path,
            "torchrun starts no HyperPod agent, so the training operator cannot start or watch this job",
            "replace torchrun with hyperpodrun, which takes the same options",
        )
    elif launch.launcher == PYTHON:
        yield Finding(
            "bare-python",
            "warning",
            launch.path,
            "python runs one process and no HyperPod agent, unless the script starts hyperpodrun itself",
            "start the script with hyperpodrun --nproc_per_node=N",
        )
    elif launch.never_run:
        command = quoted(launch.never_run.text.replace(UNKNOWN, "$..."), 30)
        yield Finding(
            "command-after-agent",
            "warning",
            launch.never_run.path,
            f"{command} does not run after training, because hyperpodrun stays up until its pod is deleted",
            "move it into a script and pass that as --post-train-script",
        )
