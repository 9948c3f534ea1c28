"""Asks the ranks where they are. faulthandler answers from C, so it works while a rank holds the GIL."""

import os
import time

from .. import console, variables, waiting
from .proc import Process

_ANSWER_SECONDS = 0.25
_TOTAL_SECONDS = 1.0
_MOST_FRAMES = 20

Stack = tuple[str, ...]


class Stacks:
    """All ranks append to one file, so they are asked in turn."""

    def __init__(self, file: int) -> None:
        self._file = file

    def collect(self, ranks: list[Process]) -> dict[Process, Stack]:
        """Each main thread's frames, the innermost last. A rank that does not answer is left out."""
        deadline, found = time.monotonic() + _TOTAL_SECONDS, {}
        for rank in ranks:
            if rank.catches(variables.STACK_SIGNAL) and time.monotonic() < deadline:
                found[rank] = self._ask(rank)
        return {rank: stack for rank, stack in found.items() if stack}

    def _ask(self, rank: Process) -> Stack:
        os.ftruncate(self._file, 0)
        sizes = [0]

        def complete() -> bool:
            sizes.append(os.fstat(self._file).st_size)
            return 0 < sizes[-1] == sizes[-2]

        rank.send(variables.STACK_SIGNAL)
        waiting.until(complete, time.monotonic() + _ANSWER_SECONDS, 0.01)
        # The main thread is the oldest, and so the last.
        main = os.pread(self._file, sizes[-1], 0).decode(errors="replace").strip().rpartition("\n\n")[2]
        return tuple(reversed([line[:300] for line in main.splitlines()[1 : _MOST_FRAMES + 1]]))


def show(stacks: dict[str, Stack]) -> None:
    """Prints equal stacks once, the rarest last, since the others are usually waiting for that rank."""
    groups: dict[Stack, list[str]] = {}
    for name, stack in stacks.items():
        groups.setdefault(stack, []).append(name)
    for stack, names in sorted(groups.items(), key=lambda group: -len(group[1])):
        console.say(f"stack of {', '.join(names)} (most recent call last):", *stack)
