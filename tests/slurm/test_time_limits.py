"""A job's time limit. Slurm's shortest is a minute."""

import pytest

from tests.slurm.test_interruptions import ALL_STEPS, assert_finishes_with_each_step_once, outcomes
from tests.support.agent import CLI
from tests.support.slurm.site import batch_script, steps, training


def test_a_job_saves_before_its_limit_and_is_requeued_with_its_log_kept(site):
    job = site.submit(training(), "--time=1")
    job.trains()
    limit = job.state.ends
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)
    first = job.status["starts"][0]
    assert (first["end"]["outcome"], first["end"]["cause"]) == ("requeued", "the time limit")
    assert first["end"]["at"] < limit


def test_only_the_last_element_of_an_array_is_requeued_at_its_limit(site):
    """That element has the array's own id."""
    script = training(
        program="counter.py out-$SLURM_ARRAY_TASK_ID", directives="--nodes=1 --array=0-2 --hold"
    )
    array = site.submit(script).id
    site.slurm("scontrol", "update", f"JobId={array}_2", "TimeLimit=1")
    site.slurm("scontrol", "release", array)
    jobs = [site.job(f"{array}_{index}") for index in range(3)]
    jobs[2].trains(start=1)
    site.hurry()
    assert [job.ends() for job in jobs] == [("COMPLETED", 0)] * 3
    assert [job.state.restarts for job in jobs] == [0, 0, 1]
    assert [steps(job.log) for job in jobs] == [ALL_STEPS] * 3
    assert [each["startCount"] for each in site.job(array).status["jobs"]] == [1, 1, 2]


@pytest.mark.long
def test_a_stock_job_just_ends_at_its_limit(site):
    job = site.submit(training(), "--time=1", "--requeue", stock=True)
    assert job.ends()[0] == "TIMEOUT"
    assert job.state.restarts == 0


@pytest.mark.long
def test_with_no_requeue_it_saves_and_ends(site):
    job = site.submit(training(directives="--nodes=2 --no-requeue"), "--time=1")
    assert job.ends() == ("FAILED", 143)
    assert (job.state.restarts, outcomes(job)) == (0, ["interrupted"])
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]
    assert "published" not in job.log


@pytest.mark.long
def test_a_job_that_is_cancelled_while_it_saves_for_its_limit_does_not_come_back(site):
    job = site.submit(training(), "--time=1", ours=["--checkpoint-every=off"])
    job.trains()
    (site.folder / "hold").touch()
    job.says("the time limit: asked")
    site.slurm("scancel", job.id)
    (site.folder / "hold").unlink()
    assert job.ends()[0] == "CANCELLED"
    assert (job.state.restarts, outcomes(job)) == (0, ["cancelled"])
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_job_that_makes_no_progress_ends_after_three_requeues(site):
    job = site.submit(batch_script("srun sleep 1000", "echo published"), "--time=1")
    assert job.ends(seconds=500)[0] == "TIMEOUT"
    assert outcomes(job) == [*["requeued"] * 3, "stalled"]
    assert "it was requeued 3 times with no new step saved, so it ends" in job.log
    assert "published" not in job.log
    site.assert_nothing_is_left()


@pytest.mark.long
def test_a_limit_that_was_raised_is_used(any_site):
    job = any_site.submit(training(), "--time=1")
    job.trains()
    any_site.slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")
    job.says("step 700\n")
    assert_finishes_with_each_step_once(job)
    assert job.state.restarts == 0


@pytest.mark.long
@pytest.mark.parametrize("target", ["", "B:"])
def test_a_warning_that_the_job_has_asked_for_counts_as_its_limit(site, target):
    job = site.submit(training(), "--time=3", f"--signal={target}TERM@150")
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)


@pytest.mark.long
def test_our_srun_alone_carries_a_stock_job_across_its_limit(site):
    job = site.submit(training().replace("srun", f"{CLI} srun --checkpoint auto"), "--time=1", stock=True)
    job.trains()
    first = site.folder / f"slurm-{job.id}.out.0"
    job.trains(start=1)
    site.hurry()
    assert job.ends() == ("COMPLETED", 0)
    assert steps(first.read_text()) + steps(job.log) == ALL_STEPS
    assert "published" not in first.read_text()
    assert outcomes(job)[0] == "requeued"
