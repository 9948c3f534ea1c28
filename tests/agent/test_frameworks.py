import re

import pytest

from tools.toolchain import ROOT


def steps(job):
    return [int(step) for step in re.findall(r"^step (\d+)$", job.log, re.MULTILINE)]


def saved_step(job, checkpoints):
    by_folder = [path.name.split("-")[1] for path in checkpoints.glob("checkpoint-*")]  # Transformers'
    (step,) = by_folder or re.findall(r"saved at (\d+)", job.log)
    return int(step)


@pytest.mark.parametrize(("name", "ranks"), [("ddp", 2), ("with_lightning", 2), ("with_transformers", 1)])
def test_the_example_checkpoints_on_preemption_and_resumes(agent, folder, name, ranks):
    def train(until_step):
        words = (ROOT / f"examples/preemption/{name}.py", folder / "saved", until_step)
        return agent(*words, ranks=ranks, environment="frameworks", env={"HF_HUB_OFFLINE": "1"}).start()

    first = train(10_000_000)
    first.wait(lambda: "step 3\n" in first.log, "three steps", 180)
    first.terminate().ends("interrupted", 143)
    saved = saved_step(first, folder / "saved")
    assert saved >= steps(first)[-1] - 1  # Transformers may save just before its last step

    second = train(saved + 3)
    second.wait(lambda: second.api.state() in ("completed", "faulted"), "the end", 180)
    second.terminate().ends("completed", 0)
    assert steps(second) == [saved + 1, saved + 2, saved + 3]
