"""Finds the ranks below a worker, and the processes that stand in between.

A Python with our module says when it trains, and when a launcher has given it a rank of its own.
Where none has said so, `_stands_between` decides. What runs below a rank is a helper, and is left alone.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from .. import variables
from ..core.worker import Worker
from . import proc
from .proc import Process

_WAITING_FOR_CHILD = re.compile("do_wait|wait4|sigsuspend")


@dataclass
class Tree:
    ranks: list[Process] = field(default_factory=list)
    between: list[Process] = field(default_factory=list)  # The outermost is first.


def find(
    worker: Worker, leader: Process, table: list[Process], number: int, in_loop: Collection[int]
) -> Tree:
    """`leader` is the worker's process, `number` the drain signal, and `in_loop` the pids in our loops."""
    # The first rank to be announced is the one that the launcher gave to the worker itself.
    launched = list(worker.given_ranks.values())[1:]
    finder = _Finder(proc.descendants([leader.pid], table), number, {*in_loop, *worker.in_group}, launched)
    finder.visit(leader)
    tree = finder.tree

    def is_out_of_reach(rank: Process) -> bool:
        """Whether a signal to the worker's process group, as stock sends it, would leave the rank running."""
        apart = rank.session != leader.session and not rank.catches(number) and rank.pid not in launched
        return rank.pid not in in_loop and (apart or rank.ignores(number))

    # Some scripts handle the signal themselves, and have their own way to tell ranks that cannot.
    handlers = [process for process in tree.between if process.catches(number)]
    return Tree(handlers) if handlers and all(map(is_out_of_reach, tree.ranks)) else tree


def worker_of(pid: int, workers: list[Worker]) -> Worker | None:
    """The worker that is that process, or has started it."""
    by_pid = {worker.pid: worker for worker in workers}
    process = proc.find(pid)
    while process:
        if worker := by_pid.get(process.pid) or by_pid.get(process.session):
            return worker
        process = proc.find(process.parent)
    return None


def has_our_module(process: Process) -> bool:
    return _is_python(process) and process.catches(variables.HOLD_AT_WAIT_SIGNAL)


def is_helper(process: Process) -> bool:
    """A DataLoader's or a pool's worker, a manager, or multiprocessing's resource tracker."""
    if not _is_python(process):
        return False
    if any("multiprocessing.resource_tracker" in word for word in process.arguments()):
        return True
    # Without our module there is no mark, and a fork is nearly always a helper.
    return process.ignores(variables.STACK_SIGNAL) if has_our_module(process) else process.is_fork()


class _Finder:
    def __init__(
        self, below: list[Process], number: int, training: Collection[int], launched: Collection[int]
    ) -> None:
        self.tree = Tree()
        self._below, self._number, self._training, self._launched = below, number, training, launched

    def visit(self, process: Process) -> None:
        if process.pid in self._training:  # Lightning's rank 0 starts the other ranks as its children.
            self.tree.ranks += [each for each in self._subtree(process) if each.pid in self._training]
            return
        children = [child for child in self._below if child.parent == process.pid]
        # Below a shell every Python is a candidate, so there a rank's variables tell nothing.
        told = {*self._training, *(self._launched if _is_python(process) else ())}
        announced = [child for child in children if any(each.pid in told for each in self._subtree(child))]
        children = announced or self._candidates(process, children)
        if announced or (children and self._stands_between(process, children)):
            self.tree.between.append(process)
        else:
            self.tree.ranks.append(process)
            # It is unclear which of two with handlers would save, so both get the signal, as on stock.
            children = list(filter(self._has_handler_below, children))
        for child in children:
            self.visit(child)

    def _candidates(self, process: Process, children: list[Process]) -> list[Process]:
        children = [child for child in children if not is_helper(child)]
        pythons = list(filter(self._has_python_below, children))
        children = pythons if pythons or _is_python(process) else children
        # `tee` and other filters have to outlive the process that they read from.
        written = {each.pipe(1) for each in self._subtree(process)} - {None}
        return [child for child in children if child.pipe(0) not in written] or children

    def _stands_between(self, process: Process, children: list[Process]) -> bool:
        """The fallback: a process is the rank if it handles the signal, and is not just awaiting a child."""
        if not process.catches(self._number):
            return True
        waits = bool(_WAITING_FOR_CHILD.search(process.blocked_in()))
        if _is_python(process):
            return waits and any(map(self._has_handler_below, children))
        return waits or any(map(self._has_python_below, children))

    def _has_handler_below(self, child: Process) -> bool:
        return any(each.catches(self._number) and not is_helper(each) for each in self._subtree(child))

    def _has_python_below(self, child: Process) -> bool:
        return any(map(_is_python, self._subtree(child)))

    def _subtree(self, process: Process) -> list[Process]:
        return [process, *proc.descendants([process.pid], self._below)]


def _is_python(process: Process) -> bool:
    return process.program().startswith(("python", "pypy"))
