"""A pretrained language model crosses two time limits and a preemption, under each framework."""

import re
from pathlib import Path

import pytest

from tests.support.ranks import lines
from tests.support.slurm.site import SHAPES, batch_script, steps, training
from tools import models

pytestmark = [pytest.mark.long, pytest.mark.alone, pytest.mark.timeout(1800)]

SCRIPTS = Path(__file__).parents[1] / "support/fine_tuning"
RESULTS = ("evaluated", "weights")
# Transformers does not read Slurm's variables, so its users pass them on.
AS_RANK = (
    "srun bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID python PROGRAM'"
)
_undisturbed = {}


def script(framework, shape):
    program = f"{SCRIPTS}/with_{framework}.py {models.folder(models.DISTILGPT2)}"
    if (framework, shape) == ("transformers", "tasks"):
        return batch_script(AS_RANK.replace("PROGRAM", program), "echo published")
    return training(shape, program)


def undisturbed(site, framework, shape):
    if (framework, shape) not in _undisturbed:
        job = site.submit(script(framework, shape), stock=True)
        assert job.ends(600) == ("COMPLETED", 0)
        assert steps(job.log) == list(range(1, 11)) and len(lines(job.log, RESULTS)) == 3
        _undisturbed[framework, shape] = job.log
        site.enter_new_folder()
    return _undisturbed[framework, shape]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_distilgpt2_ends_with_the_weights_of_its_undisturbed_run(site, framework, shape):
    expected = undisturbed(site, framework, shape)
    # An epoch has five steps. The ranks wait in each of these until they have been asked to save.
    holds = {step: site.folder / f"hold step {step}" for step in (2, 4, 7)}
    for hold in holds.values():
        hold.touch()
    job = site.submit(script(framework, shape), "--time=1")
    for number, (step, hold) in enumerate(holds.items(), 1):
        job.says(f"step {step}\n")
        if number == 2:
            site.preempt()
        job.says("finish their step and save", 2 * number)
        hold.unlink()
    assert job.ends(600) == ("COMPLETED", 0)
    assert steps(job.log) == steps(expected)
    assert lines(job.log, RESULTS) == lines(expected, RESULTS)
    assert job.log.count("published") == 1 and "Traceback" not in job.log
    starts = job.status["starts"]
    assert [each["end"].get("cause") for each in starts] == [
        "the time limit",
        "a requeue",
        "the time limit",
        None,
    ]
    assert [each["resumeCheck"] for each in starts[1:]] == re.findall(r"resumed step \d+, (\w+)", job.log)
    assert [each["resumeCheck"] for each in starts] == [None, *["checked"] * 3]
    site.assert_nothing_is_left()


def test_lightning_does_not_requeue_the_job_as_well(site):
    (hold := site.folder / "hold step 2").touch()
    job = site.submit(script("lightning", "tasks"))
    job.says("step 2\n")
    site.slurm("scancel", "--signal=USR1", job.id)  # This is what --signal=SIGUSR1@90 sends.
    hold.unlink()
    assert job.ends(600) == ("COMPLETED", 0)
    assert job.state.restarts == 0 and not list(site.folder.rglob("hpc_ckpt*"))
