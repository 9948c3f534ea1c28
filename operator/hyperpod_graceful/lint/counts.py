"""Numbers of ranks, GPUs and nodes that disagree."""

import re
from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import NNODES, NO_PYTHON, NPROC, Word, script_option
from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.command_line.programs import AGENT
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.lint.finding import Finding, Level
from hyperpod_graceful.lint.groups import Group
from hyperpod_graceful.model.fields import Path, count, field
from hyperpod_graceful.model.names import GPU, Json
from hyperpod_graceful.model.values import quoted

_LAUNCHER_MODULE = re.compile(r"\.(run|runner|launch|launcher|accelerate_cli)$")
_PROCESS_COUNTS = ("num-processes", "num-gpus", "nprocs")


def check_ranks(job: Json, group: Group) -> Iterator[Finding]:
    launch = group.launch
    if launch and launch.launcher != AGENT:
        return  # check_launcher reports it, and its options are not read
    declared = count(field(job, "spec", "nprocPerNode"))
    option = launch.options.values.get(NPROC) if launch else None
    # GPUs are compared with the workers only where each worker is one rank.
    gpus = 0 if launch and _worker_is_launcher(launch, option) else group.gpus
    if launch and option and UNKNOWN not in option.text:
        yield from _check_option(option, _level(launch), declared, gpus)
    elif launch and not option and launch.options.complete:
        yield from _check_default(launch, declared, gpus)
    elif declared and not option:
        # A script that is not in the manifest probably follows nprocPerNode.
        yield from _against_gpus("nprocPerNode", declared, group.gpus, ("spec", "nprocPerNode"), "warning")


def check_nodes(job: Json, group: Group, pods: int | None) -> Iterator[Finding]:
    """`pods` is the sum over all groups. Leaving --nnodes out is fine: the agent reads NNODES."""
    option = group.launch.options.values.get(NNODES) if group.launch else None
    if not group.launch or not option or UNKNOWN in option.text:
        return
    level = _level(group.launch)
    bounds = [count(part) for part in option.text.split(":", 1)]
    low, high = bounds[0], bounds[-1]
    if None in bounds:
        yield _bad_option("--nnodes", option, level)
    elif low != high:
        cause = f"hyperpodrun exits on the range --nnodes={low}:{high}, even in an elastic job"
        yield Finding("nnodes-range", level, option.path, cause, "give one number, or leave --nnodes out")
    elif pods and low not in (group.replicas, pods) and not field(job, "spec", "elasticPolicy"):
        cause = f"--nnodes is {low}, but replicas come to {pods}, and replicas decide how many nodes train"
        fix = "make them equal, or leave --nnodes out"
        yield Finding("nnodes-mismatch", "warning", option.path, cause, fix)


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


def _check_option(option: Word, level: Level, declared: int | None, gpus: int) -> Iterator[Finding]:
    ranks = gpus if option.text in ("auto", "gpu") else count(option.text)
    if not ranks:
        if not re.fullmatch("[a-z]+", option.text):  # torch also takes the name of a kind of device
            yield _bad_option("--nproc_per_node", option, level)
        return
    yield from _against_gpus("--nproc_per_node", ranks, gpus, option.path, level)
    if declared and declared != ranks:
        cause = f"--nproc_per_node comes to {ranks} but nprocPerNode is {declared}, and the option decides"
        yield Finding("nproc-mismatch", "warning", option.path, cause, "make them equal")


def _check_default(launch: Launch, declared: int | None, gpus: int) -> Iterator[Finding]:
    wanted = gpus or declared or 1
    if wanted == 1 and (declared or 1) == 1:
        return
    despite = f"the container has {gpus} GPUs" if gpus > 1 else f"nprocPerNode is {declared}"
    fix = f"add --nproc_per_node={wanted} before the script"
    if launch.options.nproc_after_script:
        fix = "move --nproc_per_node before the script; what follows the script is the script's"
    cause = f"hyperpodrun gets no --nproc_per_node, so it starts one process although {despite}"
    yield Finding("single-process", "warning", launch.path, cause, fix)


def _against_gpus(source: str, ranks: int, gpus: int, path: Path, level: Level) -> Iterator[Finding]:
    cause = f"{source} is {ranks}, but the container's {GPU} is {gpus}"
    fix = f"set {source} to {gpus}, or {GPU} to {ranks}"
    if ranks > gpus > 0:
        yield Finding("too-many-ranks", level, path, f"{cause}: some ranks have no GPU", fix)
    elif ranks < gpus:
        yield Finding("idle-gpus", "warning", path, f"{cause}: some GPUs have no rank", fix)


def _bad_option(name: str, option: Word, level: Level) -> Finding:
    fix = "give a whole number above zero"
    if "$" in option.text:
        fix = "fill the placeholder in; without a shell, a variable is written $(NAME)"
    cause = f"hyperpodrun cannot read {quoted(option.text, 30)} as {name}, and exits"
    return Finding("bad-launch-option", level, option.path, cause, fix)
