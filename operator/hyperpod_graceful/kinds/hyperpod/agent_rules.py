"""Mistakes in how a container starts AWS's agent, `hyperpodrun`."""

import re
from collections.abc import Iterator, Sequence

from hyperpod_graceful.command_line.agent_options import (
    NNODES,
    NO_PYTHON,
    NPROC,
    SERVER_HOST,
    SHUTDOWN_TIMEOUT,
    Word,
    script_option,
)
from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.command_line.programs import AGENT, PYTHON, TORCHRUN
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.kinds.kind import Group, total_replicas
from hyperpod_graceful.kinds.ranks import check_against_gpus, check_against_pods, single_process
from hyperpod_graceful.model.fields import count, field
from hyperpod_graceful.model.findings import Finding, Level
from hyperpod_graceful.model.gpus import Gpus
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful.model.values import quoted, seconds_text

_LAUNCHER_MODULE = re.compile(r"\.(run|runner|launch|launcher|accelerate_cli)$")
_PROCESS_COUNTS = ("num-processes", "num-gpus", "nprocs")


def check_agent(job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
    yield from _check_launcher(group)
    yield from _check_address(group)
    yield from _check_ranks(job, group)
    yield from _check_nodes(job, group, groups)
    yield from _check_shutdown_timeout(group)


def _check_launcher(group: Group) -> Iterator[Finding]:
    launch = group.launch
    if launch is None:
        return
    if launch.launcher == TORCHRUN:
        # In a pod of several containers, only its GPUs show that this one trains.
        trains = len(group.container_names) == 1 or group.gpus.number > 0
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


def _check_address(group: Group) -> Iterator[Finding]:
    host = group.launch.options.values.get(SERVER_HOST) if group.launch else None
    if host and (host.text in ("localhost", "::1") or host.text.startswith("127.")):
        cause = "the agent listens on loopback only, but the training operator calls it at the pod's IP"
        yield Finding("agent-unreachable", "warning", host.path, cause, "leave --server-host out")


def _check_shutdown_timeout(group: Group) -> Iterator[Finding]:
    """A --shutdown-timeout that is shorter than the drain does no harm, because the drain overrides it."""
    option = group.launch.options.values.get(SHUTDOWN_TIMEOUT) if group.launch else None
    if group.settings.enabled and option and (asked := count(option.text)) and asked > group.drain_seconds:
        drain = f"{seconds_text(group.drain_seconds)}s"
        cause = f"--shutdown-timeout is {asked}s, but in a terminated pod the drain kills workers after "
        fix = f'annotate the job with {PREFIX}drain-timeout: "{asked}"'
        yield Finding("shutdown-timeout-overridden", "warning", option.path, cause + drain, fix)


def _check_ranks(job: Json, group: Group) -> Iterator[Finding]:
    launch = group.launch
    if launch and launch.launcher != AGENT:
        return  # _check_launcher reports it, and its options are not read
    declared = count(field(job, "spec", "nprocPerNode"))
    option = launch.options.values.get(NPROC) if launch else None
    # GPUs are compared with the workers only where each worker is one rank.
    gpus = Gpus() if launch and _worker_is_launcher(launch, option) else group.gpus
    if launch and option and UNKNOWN not in option.text:
        yield from _check_option(option, _level(launch), declared, gpus)
    elif launch and not option and launch.options.complete:
        yield from _check_default(launch, declared, gpus)
    elif declared and not option:
        # A script that is not in the manifest probably follows nprocPerNode.
        yield from check_against_gpus(
            "nprocPerNode", declared, group.gpus, ("spec", "nprocPerNode"), "warning"
        )


def _check_nodes(job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
    """Leaving --nnodes out is fine, because the agent then reads NNODES."""
    option = group.launch.options.values.get(NNODES) if group.launch else None
    if not group.launch or not option or UNKNOWN in option.text:
        return
    level = _level(group.launch)
    low, high = (count(option.text.split(":", 1)[end]) for end in (0, -1))
    if not (low and high):
        yield _bad_option("--nnodes", option, level)
    elif low != high:
        cause = f"hyperpodrun exits on the range --nnodes={low}:{high}, even in an elastic job"
        yield Finding("nnodes-range", level, option.path, cause, "give one number, or leave --nnodes out")
    elif (pods := total_replicas(groups)) and not field(job, "spec", "elasticPolicy"):
        yield from check_against_pods("--nnodes", option, {pods, group.replicas or pods})


def _worker_is_launcher(launch: Launch, nproc: Word | None) -> bool:
    """Whether the agent's only worker may start the ranks itself, as `accelerate launch` does.

    Any program can, so the signs are general ones: it is not a Python script, or it is a launcher's
    module, or it is told how many processes to start.
    """
    script = launch.options.script
    if not script or (nproc and count(nproc.text) != 1):
        return False
    if NO_PYTHON in launch.options.values or _LAUNCHER_MODULE.search(script[0].text):
        return True
    return script_option(script, _PROCESS_COUNTS) is not None


def _level(launch: Launch) -> Level:
    return "error" if launch.certain else "warning"


def _check_option(option: Word, level: Level, declared: int | None, gpus: Gpus) -> Iterator[Finding]:
    # torch's `auto` and `gpu` count CUDA devices, so they say nothing of the ranks on Trainium.
    cuda_devices = gpus.number if gpus.resource.startswith("nvidia.com/") else 0
    ranks = cuda_devices if option.text in ("auto", "gpu") else count(option.text)
    if not ranks:
        if not re.fullmatch("[a-z]+", option.text):  # torch also takes the name of a kind of device
            yield _bad_option("--nproc_per_node", option, level)
        return
    yield from check_against_gpus("--nproc_per_node", ranks, gpus, option.path, level)
    if declared and declared != ranks:
        cause = f"--nproc_per_node comes to {ranks} but nprocPerNode is {declared}, and the option decides"
        yield Finding("nproc-mismatch", "warning", option.path, cause, "make them equal")


def _check_default(launch: Launch, declared: int | None, gpus: Gpus) -> Iterator[Finding]:
    wanted = (gpus.number or declared if gpus.one_rank_each else declared or gpus.number) or 1
    if wanted == 1 and (declared or 1) == 1:
        return
    despite = f"the container has {gpus.number} GPUs" if gpus.number > 1 else f"nprocPerNode is {declared}"
    yield single_process(launch, despite, wanted)


def _bad_option(name: str, option: Word, level: Level) -> Finding:
    fix = "give a whole number above zero"
    if "$" in option.text:
        fix = "fill the placeholder in; without a shell, a variable is written $(NAME)"
    cause = f"hyperpodrun cannot read {quoted(option.text, 30)} as {name}, and exits"
    return Finding("bad-launch-option", level, option.path, cause, fix)
