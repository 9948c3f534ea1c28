"""The benchmarks that need no cluster."""

import asyncio
import contextlib
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import hyperpod_graceful_patch
from hyperpod_graceful.cluster import background
from tests.support.agent import WORKER, Agent
from tests.support.operator_harness import OperatorHarness, SimulatedSidecars
from tests.support.shapes import SHAPES
from tools import toolchain
from tools.bench.figures import TRAP, alternate
from tools.waiting import until

CONTENDERS: dict[str, dict[str, Any]] = {
    "stock": {"stock": True},
    "bash trap": {"stock": True, "shape": TRAP},
    "ours": {},
    "ours behind | tee": {"shape": SHAPES["tee"]},
}
STEPS = """
import time, torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer, times = torch.optim.SGD(model.parameters(), lr=1e-4), []
for _ in range(2000):
    began = time.perf_counter()
    optimizer.zero_grad(); model(torch.randn(64, 256)).square().mean().backward(); optimizer.step()
    times.append(time.perf_counter() - began)
print("mean step", sum(times[200:]) / 1800 * 1000, flush=True)
"""


@contextlib.contextmanager
def agent(*words: str, **options: Any) -> Iterator[Agent]:
    with tempfile.TemporaryDirectory() as folder:
        job = Agent(
            folder, "--server-log-level=warning", "--tee=3", f"--log_dir={folder}/logs", *words, **options
        )
        try:
            yield job
        finally:
            job.close()


def exit_after_completion() -> None:
    """SIGTERM to exit, after 8 ranks have completed"""

    def measure(options: dict[str, Any]) -> float:
        with agent(WORKER, "--finish", "--lines=500", ranks=8, **options) as job:
            job.start().reaches("completed")
            began = time.perf_counter()
            job.terminate().process.wait()
            seconds = time.perf_counter() - began
            assert options.get("stock") or len(re.findall(r": line \d+\n", job.log)) == 8 * 500
            return seconds

    alternate({name: partial(measure, options) for name, options in CONTENDERS.items()}, 9, "s")


def signal_latency() -> None:
    """SIGTERM to the last of 8 workers' handlers"""

    def measure(options: dict[str, Any]) -> float:
        with agent(WORKER, "--save=0.3", ranks=8, **options) as job:
            job.start().wait(lambda: len(list(job.folder.rglob("stdout.log"))) == 8, "the workers")
            job.wait(
                lambda: all("training" in path.read_text() for path in job.folder.rglob("stdout.log")), "them"
            )
            began = time.time()
            job.terminate().exit_code()
            return (max(map(float, re.findall(r"got SIGTERM at (\S+)", job.log))) - began) * 1000

    alternate({name: partial(measure, options) for name, options in CONTENDERS.items()}, 9, "ms")


def step_time() -> None:
    """a training step of a small model on one core"""

    def measure(**options: Any) -> float:
        with agent("--no-python", "python", "-c", STEPS, ranks=1, **options) as job:
            job.start()
            until(lambda: job.api.state() == "completed", "the end", period=1)
            job.terminate().exit_code()
            return float(re.findall(r"mean step (\d\S+)", job.log)[0])

    alternate({"stock": partial(measure, stock=True), "ours": measure}, 7, "ms")


def python_start() -> None:
    """start-up of a Python that is not the agent, with no cached bytecode for our file"""
    python = toolchain.prefix("agent") / "bin/python"

    def measure(**environ: str) -> float:
        began = time.perf_counter()
        subprocess.run([python, "-B", "-c", "pass"], env=environ, check=True)
        return (time.perf_counter() - began) * 1000

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(hyperpod_graceful_patch.__file__).parent / "boot/sitecustomize.py", folder)
        alternate({"without": measure, "with": partial(measure, PYTHONPATH=folder)}, 200, "ms")


def peer_notice() -> None:
    """from deleting 1,000 pods to the last notice; one process plays the operator and the sidecars"""
    requests = []

    async def measure() -> float:
        sidecars = SimulatedSidecars()
        harness = OperatorHarness(await sidecars.listen(), [f"p{number}" for number in range(1000)])
        began = time.time()
        for name in harness.pods:
            harness.change(name, terminating_since=began)
        await background.settle(60)
        await harness.sidecars.close()
        await sidecars.close()
        assert len({pod for pod, _, _ in sidecars.notices}) == 1000
        requests.append(len(sidecars.notices) + len(sidecars.questions))
        return float(sidecars.notices[-1][2] - began)

    alternate({"ours": lambda: asyncio.run(measure())}, 7, "s")
    print(f"  at most {max(requests)} requests")


ALL = [exit_after_completion, signal_latency, step_time, python_start, peer_notice]
