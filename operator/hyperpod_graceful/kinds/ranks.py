"""Compares what a launcher is told with the job's GPUs and pods, for any kind of job."""

from collections.abc import Iterator, Set

from hyperpod_graceful.command_line.agent_options import Word
from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.model.fields import Path, count
from hyperpod_graceful.model.findings import Finding, Level
from hyperpod_graceful.model.gpus import Gpus


def check_against_gpus(source: str, ranks: int, gpus: Gpus, path: Path, level: Level) -> Iterator[Finding]:
    """`source` is the option or the field that gives the number of ranks, and `path` is its place."""
    cause = f"{source} is {ranks}, but the container's {gpus.resource} is {gpus.number}"
    fix = f"set {source} to {gpus.number}, or {gpus.resource} to {ranks}"
    if not gpus.one_rank_each:
        fix = f"set {source} to the number of NeuronCores on those devices"
    if ranks > gpus.number > 0 and gpus.one_rank_each:
        yield Finding("too-many-ranks", level, path, f"{cause}: some ranks have no GPU", fix)
    elif ranks < gpus.number:
        yield Finding("idle-gpus", "warning", path, f"{cause}: some GPUs have no rank", fix)


def check_against_pods(source: str, nodes: Word, right: Set[int]) -> Iterator[Finding]:
    """`nodes` is a number or a range such as 2:4, and `right` holds the numbers that would suit the job."""
    low, high = (count(nodes.text.split(":", 1)[end]) for end in (0, -1))
    if right and low and high and not any(low <= number <= high for number in right):
        given = low if low == high else f"{low}:{high}"
        cause = f"{source} is {given}, but the job has {max(right)} pod{'s' * (max(right) != 1)}"
        yield Finding("nnodes-mismatch", "warning", nodes.path, cause, f"set {source} to {max(right)}")


def single_process(launch: Launch, despite: str, wanted: int) -> Finding:
    fix = f"add --nproc_per_node={wanted} before the script"
    if launch.options.nproc_after_script:
        fix = "move --nproc_per_node before the script; what follows the script is the script's"
    cause = f"{launch.launcher} gets no --nproc_per_node, so it starts one process although {despite}"
    return Finding("single-process", "warning", launch.path, cause, fix)
