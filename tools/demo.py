"""`make demo`: the same unchanged Trainer script under torchrun, preempted without us and with us."""

import contextlib
import itertools
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

from hyperpod_graceful.rehearsal.node import Node, terminate
from tests.support.agent import CLI, training_environ
from tests.support.ranks import FRAMEWORKS, OFFLINE, lines, steps
from tools import toolchain
from tools.waiting import until

_SCRIPT = "examples/preemption/with_transformers.py"
_OURS = ("run", "--checkpoint", "auto", "--run-id", "demo", "--")
_PREEMPTED_AFTER = 100
_GRACE_SECONDS = 60


@contextlib.contextmanager
def training(folder: str, stock: bool, count: int) -> Iterator[tuple[Node, Path]]:
    """Gives a pod that has taken that many steps, and its log."""
    log = Path(folder, "log")
    train = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    train += [str(toolchain.ROOT / _SCRIPT), f"{folder}/out", str(10**6)]
    command = ["sh", "-c", 'exec "$@" >"$0" 2>&1', str(log), *([] if stock else [CLI, *_OURS]), *train]
    log.write_text("")
    with contextlib.closing(Node(command, {**training_environ(folder, FRAMEWORKS), **OFFLINE})) as pod:
        until(lambda: len(steps(log.read_text())) >= count or pod.exit_code is not None, "training", 600)
        if pod.exit_code is not None:
            sys.exit(f"the script exited with {pod.exit_code}:\n{log.read_text()[-4000:]}")
        yield pod, log


def story(stock: bool) -> list[str]:
    """Trains, terminates the pod as the kubelet would, starts it again, and tells what happened."""
    with tempfile.TemporaryDirectory() as folder:
        with training(folder, stock, _PREEMPTED_AFTER) as (pod, log):
            terminate([pod], _GRACE_SECONDS)
            last, last_line = steps(log.read_text())[-1], log.read_text().splitlines()[-1]
        told = [f"trained to step {last}", "--- SIGTERM ---", last_line, f"exit code {pod.exit_code}"]
        with training(folder, stock, 1) as (_, log):
            again = steps(log.read_text())[0]
            told += ["--- the replacement pod ---", *lines(log.read_text(), "[hyperpod-graceful] resuming")]
        told += [f"its first step is {again}", "", f"STEPS LOST: {last + 1 - again} of {last}"]
    return [line.replace(f"{folder}/", "") for line in told]


def print_side_by_side(stories: dict[str, list[str]]) -> None:
    width = max(38, min(70, (shutil.get_terminal_size((120, 24)).columns - 3) // 2))
    columns = [
        [part for line in [title, "=" * width, *told] for part in textwrap.wrap(line, width) or [""]]
        for title, told in stories.items()
    ]
    print()
    for left, right in itertools.zip_longest(*columns, fillvalue=""):
        print(f"{left:<{width}} | {right}".rstrip())


def main() -> None:
    stories = {}
    for title, stock in (("torchrun", True), ("torchrun under hyperpod-graceful", False)):
        print(f"preempting {_SCRIPT} on two ranks: {title} ...", file=sys.stderr, flush=True)
        stories[title] = story(stock)
    print_side_by_side(stories)
    print("\nTry it on your own script, in your own environment:\n")
    print(f"    {CLI} rehearse --checkpoint auto --resume -- torchrun --nproc_per_node=2 train.py")


if __name__ == "__main__":
    main()
