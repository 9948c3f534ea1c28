"""`make demo`: the same unchanged Trainer script, preempted under the stock agent and under ours."""

import itertools
import shutil
import sys
import tempfile
import textwrap

from tests.support.gang import gang
from tests.support.ranks import lines, steps
from tools import toolchain

_SCRIPT = "examples/preemption/with_transformers.py"
_PREEMPTED_AFTER = 100


def story(stock: bool) -> list[str]:
    """Trains, terminates the agent as the kubelet would, starts it again, and tells what happened."""
    with tempfile.TemporaryDirectory() as folder:
        words = (toolchain.ROOT / _SCRIPT, "out", 10**6)
        with gang(folder, *words, pods=1, ranks=2, stock=stock) as (first,):
            first.wait(lambda: f"step {_PREEMPTED_AFTER}\n" in first.log, "training", 240)
            code = first.terminate().exit_code()
        with gang(folder, *words, pods=1, ranks=2, stock=stock) as (second,):
            again = second.wait(lambda: steps(second.log), "training", 240)[0]
        last = steps(first.log)[-1]
        told = [
            f"trained to step {last}",
            "--- SIGTERM ---",
            first.tail.splitlines()[-1],
            f"exit code {code}",
        ]
        told += ["--- the replacement pod ---", *lines(second.log, "[hyperpod-graceful] resuming")]
        told += [f"its first step is {again}", "", f"STEPS LOST: {last + 1 - again} of {last}"]
    return [line.replace(f"{folder}/", "") for line in told]


def main() -> None:
    width = max(38, min(70, (shutil.get_terminal_size((120, 24)).columns - 3) // 2))
    columns = []
    for title, stock in (("hyperpodrun", True), ("with hyperpod-graceful/checkpoint: auto", False)):
        print(f"preempting {_SCRIPT} on two ranks: {title} ...", file=sys.stderr, flush=True)
        told = [title, "=" * width, *story(stock)]
        columns.append([part for line in told for part in textwrap.wrap(line, width) or [""]])
    print()
    for left, right in itertools.zip_longest(*columns, fillvalue=""):
        print(f"{left:<{width}} | {right}".rstrip())


if __name__ == "__main__":
    main()
