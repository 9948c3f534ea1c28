"""What `checkpoint-on-failure` keeps and what it costs, on two CPU ranks under torchrun."""

import functools
import random
import time
from statistics import median

from tests.support.failing_job import NAMED, ON_FAILURE, OVER, FailingJob
from tests.support.gang import SAVING
from tests.support.torchrun_job import private_network
from tools.bench.figures import alternate, rounds_or

_PACED = {"steps": 10**6, "pace": 0.05}
_WARM_UP, _STEPS = 100, 1100


def _steps_lost(run: tuple[str, ...] | None) -> int:
    options = _PACED | ({} if run else {"save": 25})
    with private_network() as network:
        job, moment = (
            FailingJob(network, "transformers", "ddp", options, run=run or ()),
            random.randint(30, 49),
        )
        job.start(stock=not run).wait(lambda: moment in job.ended, "training")
        time.sleep(random.uniform(0, 0.05))  # The moment falls anywhere in a step.
        job.pods[0].kill()
        job.pods[1].exit_code()
        again = FailingJob(network, "transformers", "ddp", options | {"resume": not run}, run=run or ())
        again.start(stock=not run).wait(lambda: again.ended, "a step")
        return int(max(job.ended) + 1 - min(again.ended))


def work_lost_to_a_killed_node() -> None:
    """Steps of 0.06 s that are done again after rank 0's node is killed, between steps 30 and 50"""
    for name, run in (
        ("stock, saving every 25", None),
        ("checkpoint-every 1s", (*SAVING, "--checkpoint-every=1s")),
        ("checkpoint-on-failure", ON_FAILURE),
    ):
        print(f"  {name:<24}{', '.join(str(_steps_lost(run)) for _ in range(rounds_or(5)))}", flush=True)


def from_death_to_checkpoint() -> None:
    """Seconds from the loss of rank 0's node until it is named, and until the checkpoint is whole"""
    for how in ("kill", "vanish", "freeze"):
        named, whole, saves = [], [], []
        for _ in range(rounds_or(3)):
            with private_network() as network:
                job = FailingJob(network, "transformers", "ddp", _PACED).start().says("ended step 5 ")
                time.sleep(random.uniform(0, 1))  # The moment falls anywhere between two heartbeats.
                began = time.monotonic()
                getattr(job.pods[0], how)()
                named.append(job.says(NAMED) and time.monotonic() - began)
                whole.append(job.says(OVER) and time.monotonic() - began)
                job.pods[1].exit_code()
                saves.append(job.pods[1].record["report"]["checkpoints"][-1]["seconds"])
        figures = (f"{median(each):.2f} s (at most {max(each):.2f})" for each in (named, whole, saves))
        print("  {:<8}named {}; whole {}; the save alone {}".format(how, *figures), flush=True)


def _step_milliseconds(framework: str, run: tuple[str, ...] | None, **more: bool) -> float:
    options = {"steps": _STEPS, "rows": 10**4, **more}
    with private_network() as network:
        job = FailingJob(network, framework, "batchnorm", options, nodes=1, ranks=2, run=run or ())
        job.start(stock=not run).weights()
        return float(job.ended[_STEPS] - job.ended[_WARM_UP]) / (_STEPS - _WARM_UP) * 1e3


def step_with_checkpoint_on_failure() -> None:
    """The mean time of a step of a tiny model with BatchNorm"""
    ways = {"stock": None, "checkpoint: auto": SAVING, "checkpoint-on-failure": ON_FAILURE}
    for framework in ("transformers", "lightning"):
        print(f" {framework}")
        measure = functools.partial(_step_milliseconds, framework)
        contenders = {name: functools.partial(measure, run) for name, run in ways.items()}
        floor = functools.partial(measure, None, one_more_all_reduce=True)
        alternate({**contenders, "stock and an all-reduce": floor}, 5, "ms")


ALL = [work_lost_to_a_killed_node, from_death_to_checkpoint, step_with_checkpoint_on_failure]
