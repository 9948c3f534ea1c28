"""Compares a pod's number of ranks with its GPUs, for any kind of job."""

from collections.abc import Iterator

from hyperpod_graceful.model.fields import Path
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
