"""What `checkpoint-every` keeps and what it costs, with a loop of one's own on two ranks under torchrun."""

import contextlib
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from tests.support.containers import Network
from tests.support.gang import SAVING
from tests.support.ranks import SCRIPTS
from tools.bench.figures import rounds_or

_INTERVAL = 1.0


@contextlib.contextmanager
def _job(every: str, mode: str = "train") -> Iterator[Callable[[], Any]]:
    """Gives a function that starts the job's node."""
    command = ("torchrun", "--nproc-per-node=2", SCRIPTS / "timed_loop.py", mode)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Network(folder)) as network:
        yield lambda: network.start("node", *command, run=(*SAVING, f"--checkpoint-every={every}"))


def _steps(log: str) -> dict[int, float]:
    return {int(step): float(at) for step, at in re.findall(r"^step (\d+) at (\S+)$", log, re.MULTILINE)}


def _saves(log: str) -> list[tuple[float, float]]:
    found = re.findall(r"^save from (\S+) to (\S+)$", log, re.MULTILINE)
    return [(float(began), float(ended)) for began, ended in found]


def killed_node() -> None:
    """Seconds of work done again after the node is killed at a random moment, with checkpoint-every 1s"""
    lost, saves = [], []
    with _job(f"{_INTERVAL:g}s") as start:
        node = start()
        for _ in range(rounds_or(20)):
            node.prints("save from")
            time.sleep(random.uniform(0, 1.2 * _INTERVAL))  # The moment falls anywhere in one round.
            node.kill()
            ended, node = node, start().prints("\nstep ")
            before = _steps(ended.log)
            resumed = min(_steps(node.log)) - 1
            # A save's own time is no work, so the count starts when the resumed save had ended.
            whole = min((end for _, end in _saves(ended.log) if end > before[resumed]), default=None)
            lost.append(max(0.0, max(before.values()) - whole) if whole else 0.0)
            saves += [end - began for began, end in _saves(ended.log)]
    print(f"  median {median(lost):.2f} s, at most {max(lost):.2f} s, in {len(lost)} kills")
    print(f"  the target, the interval and one save: {_INTERVAL + median(saves):.2f} s")


def time_saving() -> None:
    """The share of the time spent saving with checkpoint-every auto, from the first save's end"""
    count = rounds_or(5)
    with _job("auto") as start:
        node = start()
        for number in range(count + 1):
            node.prints("save from", number + 1)
        (_, since), *saves = _saves(node.log)
    saving, whole = sum(end - began for began, end in saves), saves[-1][1] - since
    print(f"  {saving / whole:.2%}: {len(saves)} saves took {saving:.2f} s of {whole:.1f} s")


def should_save_call() -> None:
    """One call of should_save(), while the other rank makes none, so with no collective"""
    with _job("1h", "calls") as start:
        line = start().prints("calls ").log.partition("calls ")[2].splitlines()[0]
    each = [float(seconds) * 1e6 for seconds in line.split()]
    print(f"  median {median(each):.2f} µs ({min(each):.2f} to {max(each):.2f}, {len(each)} runs)")


ALL = [killed_node, time_saving, should_save_call]
