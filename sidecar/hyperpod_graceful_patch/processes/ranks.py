"""Finds the rank inside a worker: the process that should get the drain signal."""

import os
from collections.abc import Callable

from .proc import Process

_WRAPPERS = {"sh", "bash", "dash", "ash", "zsh", "ksh", "busybox", "uv", "uvx", "time", "timeout", "tini"}
_PYTHON_WRAPPERS = {"conda", "mamba", "poetry", "pipenv", "pdm", "hatch"}


def is_python(process: Process) -> bool:
    if not process.program().startswith(("python", "pypy")):
        return False
    return _PYTHON_WRAPPERS.isdisjoint(map(os.path.basename, process.arguments()[1:2]))


def targets(leader: Process, table: list[Process], number: int) -> list[Process]:
    """Whom to signal, in order. Never what runs below a rank, such as DataLoader workers."""
    wrappers, ranks = _split(leader, table, is_python)
    if not ranks:
        wrappers, ranks = _split(leader, table, lambda process: process.program() not in _WRAPPERS)
    # A `tee` or other filter has to outlive what it reads.
    written = {process.pipe(1) for process in [*wrappers, *ranks]} - {None}
    sources = [rank for rank in ranks if rank.pipe(0) not in written]
    ranks = sources or ranks
    # A rank that handles the signal passes its exit code up through the script around it. If it is
    # just going to die, the script is signalled too, or it would go on to its next command.
    if any(rank.catches(number) for rank in ranks):
        return ranks
    return [wrapper for wrapper in wrappers if wrapper.pipe(0) not in written] + ranks


def _split(
    leader: Process, table: list[Process], is_rank: Callable[[Process], bool]
) -> tuple[list[Process], list[Process]]:
    """Walks down from the leader and stops at each rank: what it passed, and the ranks."""
    passed, ranks, waiting = [], [], [leader]
    for process in waiting:
        if is_rank(process):
            ranks.append(process)
        else:
            passed.append(process)
            waiting += [child for child in table if child.parent == process.pid]
    return passed, ranks
