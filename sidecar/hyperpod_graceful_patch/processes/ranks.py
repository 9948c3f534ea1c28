"""Finds the processes that train below a worker, by what they do and not by their names.

From the worker downwards, a process stands in between if something below it is more likely to train:
it has joined a process group, was given a rank of its own, or is what the process is waiting for.
The first process that does not is a rank. What runs below a rank is a helper, and is left alone.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from .. import variables
from ..core.history import Worker
from . import proc
from .proc import Process

# torch starts these threads in a process that joins a process group. A fork does not inherit them.
_GROUP_THREADS = (b"pt_gloo", b"gloo_", b"pt_nccl")
# A launcher gives each of its children new values for some of these.
_RANK_VARIABLES = ("TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_RUN_ID", "LOCAL_RANK")
_IN_WAIT = re.compile("do_wait|wait4|sigsuspend")
_IN_READ = re.compile("pipe_read|poll")  # of a child's output, or of multiprocessing's sentinels


@dataclass
class Tree:
    ranks: list[Process] = field(default_factory=list)
    between: list[Process] = field(default_factory=list)  # the outermost first


def find(leader: Process, table: list[Process], number: int, in_loop: Collection[int] = ()) -> Tree:
    """`number` is the drain signal, and `in_loop` the pids that have said that they train."""
    below = proc.descendants([leader.pid], table)
    if not below:
        return Tree([leader])
    finder = _Finder([leader, *below], number, in_loop)
    finder.visit(leader)
    tree = finder.tree
    # Some scripts handle the signal themselves, and have their own way to tell ranks that cannot.
    deaf = all(rank.pid not in in_loop and _is_out_of_reach(rank, leader, number) for rank in tree.ranks)
    handlers = [process for process in tree.between if process.catches(number)]
    return Tree(handlers) if deaf and handlers else tree


def worker_of(pid: int, workers: list[Worker]) -> Worker | None:
    """The worker that is that process, or has started it."""
    by_pid = {worker.pid: worker for worker in workers}
    process = proc.find(pid)
    while process:
        if worker := by_pid.get(process.pid) or by_pid.get(process.session):
            return worker
        process = proc.find(process.parent)
    return None


def has_joined_group(process: Process) -> bool:
    return any(name.startswith(_GROUP_THREADS) for name in process.thread_names())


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
    def __init__(self, processes: list[Process], number: int, in_loop: Collection[int]) -> None:
        self.tree = Tree()
        self._all, self._number = processes, number
        self._training = {each for each in processes if each.pid in in_loop or has_joined_group(each)}
        self._written = {process.pipe(1) for process in processes} - {None}

    def visit(self, process: Process) -> None:
        if process in self._training:  # Lightning's rank 0 starts the other ranks as its children
            self.tree.ranks += [each for each in self._subtree(process) if each in self._training]
            return
        children = self._likely_children(process)
        if children and self._stands_between(process, children):
            self.tree.between.append(process)
        else:
            self.tree.ranks.append(process)
            # It is unclear which of two with handlers would save, so both get the signal, as on stock.
            handles = process.catches(self._number)
            children = [child for child in children if handles and self._handles_below(child)]
        for child in children:
            self.visit(child)

    def _likely_children(self, process: Process) -> list[Process]:
        """Those in whose subtrees the ranks would be."""
        children = [child for child in self._all if child.parent == process.pid]
        if training := [child for child in children if self._training.intersection(self._subtree(child))]:
            return [child for child in children if child in training or _was_given_rank(child, process)]
        children = [child for child in children if not is_helper(child)]
        pythons = [child for child in children if any(map(_is_python, self._subtree(child)))]
        children = pythons if pythons or _is_python(process) else children
        # `tee` and other filters have to outlive what they read.
        return [child for child in children if child.pipe(0) not in self._written] or children

    def _stands_between(self, process: Process, children: list[Process]) -> bool:
        below = [each for child in children for each in self._subtree(child)]
        if self._training.intersection(below) or any(_was_given_rank(child, process) for child in children):
            return True
        if not _is_python(process) and any(map(_is_python, below)):
            return True
        blocked, own_cpu = process.blocked_in(), process.cpu_seconds()
        cpu_below = sum(each.cpu_seconds() for each in below if each.session == process.session)
        handler_below = any(map(self._handles_below, children))
        if process.catches(self._number) and _is_python(process):
            # It may be a rank that is waiting for a helper, but then it has done most of the work.
            return handler_below and bool(_IN_WAIT.search(blocked)) and own_cpu < 2 * cpu_below + 1
        waits = bool(_IN_WAIT.search(blocked) or _IN_READ.search(blocked))
        return handler_below or waits or cpu_below > 2 * own_cpu + 1

    def _handles_below(self, child: Process) -> bool:
        return any(each.catches(self._number) and not is_helper(each) for each in self._subtree(child))

    def _subtree(self, process: Process) -> list[Process]:
        return [process, *proc.descendants([process.pid], self._all)]


def _is_python(process: Process) -> bool:
    return process.program().startswith(("python", "pypy"))


def _was_given_rank(child: Process, parent: Process) -> bool:
    if not _is_python(parent):
        return False  # a shell script exports these for its one command
    return any(child.variable(name) not in (b"", parent.variable(name)) for name in _RANK_VARIABLES)


def _is_out_of_reach(rank: Process, leader: Process, number: int) -> bool:
    """Whether the stock agent's signal to the worker's process group would leave it running."""
    launched = rank.variable("TORCHELASTIC_ERROR_FILE") != leader.variable("TORCHELASTIC_ERROR_FILE")
    apart = rank.session != leader.session and not rank.catches(number) and not launched
    return apart or rank.ignores(number)
