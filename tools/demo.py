"""`make demo`: a small real PyTorch job under the stock agent and under ours, side by side."""

import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap

from tools import toolchain

_MOST_LINES = 16


def ending(*options: str) -> list[str]:
    """What the agent prints from SIGTERM on, and its exit code."""
    path = f"{toolchain.prefix('agent')}/bin:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        job = ["hyperpodrun", "--nproc_per_node=2", "--server-log-level=warning"]
        job += [str(toolchain.ROOT / "examples/preemption/ddp.py"), folder, "5"]
        command = [sys.executable, "-m", "hyperpod_graceful", "rehearse", *options, "--", *job]
        environ = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": folder}
        log = subprocess.run(
            command, env=environ, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ).stdout
    before, found, after = log.partition("[rehearse] the agent says completed; sending SIGTERM\n")
    if not found:
        raise SystemExit(f"the job did not complete:\n{log}")
    lines = [line for line in after.splitlines() if line and not line.startswith(("[rehearse]", "[HyperPod"))]
    return [
        *re.findall(r"^(?:step 5|saved at 5)", before, re.MULTILINE),
        "--- SIGTERM ---",
        *_fold_frames(lines),
        "",
        *re.findall(r"exit code: \d+", after),
    ]


def _fold_frames(lines: list[str]) -> list[str]:
    folded = []
    for indented, group in itertools.groupby(lines, key=lambda line: line.startswith(" ")):
        run = list(group)
        folded += [f"  ... {len(run)} lines ..."] if indented else run
    return folded[-_MOST_LINES:]


def main() -> None:
    columns = []
    width = max(38, min(70, (shutil.get_terminal_size((120, 24)).columns - 3) // 2))
    for title, options in (("hyperpodrun", ["--stock"]), ("hyperpodrun with hyperpod-graceful", [])):
        print(f"training two ranks under {title} ...", file=sys.stderr, flush=True)
        lines = [title, "=" * width, *ending(*options)]
        columns.append([part for line in lines for part in textwrap.wrap(line, width) or [""]])
    print()
    for left, right in itertools.zip_longest(*columns, fillvalue=""):
        print(f"{left:<{width}} | {right}".rstrip())


if __name__ == "__main__":
    main()
