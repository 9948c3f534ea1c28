"""Preemptions, requeues, cancellations and failures, on a real Slurm."""

import re
import signal

import psutil
import pytest

from tests.support.slurm.site import EXAMPLES, SHAPES, batch_script, result, steps, training
from tools.slurm.packages import IS_OLD
from tools.waiting import until

ALL_STEPS = list(range(1, 2001))


def assert_finishes_with_each_step_once(job):
    job.site.hurry()
    assert job.ends() == ("COMPLETED", 0)
    assert steps(job.log) == ALL_STEPS
    assert job.log.count("published") == 1
    job.site.assert_nothing_is_left()


def outcomes(job):
    return [start["end"] and start["end"]["outcome"] for start in job.status["starts"]]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_preempted_job_ends_with_the_weights_of_an_undisturbed_stock_job(site, shape):
    script = training(shape, "loop.py")
    job = site.submit(script)
    job.trains()
    site.preempt()
    job.trains(start=1)
    site.hurry()
    assert job.ends() == ("COMPLETED", 0)
    assert steps(job.log) == list(range(1, 1501))
    assert job.log.count("published") == 1
    assert "Traceback" not in job.log
    assert outcomes(job) == ["requeued", "completed"]
    site.assert_nothing_is_left()

    site.enter_new_folder()
    site.hurry()
    stock = site.submit(script, stock=True)
    assert stock.ends() == ("COMPLETED", 0)
    assert result(job.log) == result(stock.log) != []


def test_a_requeued_job_saves_and_goes_on(site):
    job = site.submit(training())
    job.trains()
    site.slurm("scontrol", "requeue", job.id)
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)
    first, second = job.status["starts"]
    assert second["resumedStep"] == first["checkpoints"][-1]["step"]


def test_a_cancelled_job_saves_and_never_comes_back_but_a_run_id_resumes_it(site):
    job = site.submit(training(), ours=["--run-id", "my run"])
    job.trains()
    site.slurm("scancel", job.id)
    assert job.ends()[0] == "CANCELLED"
    assert (job.state.restarts, job.status["verdict"]) == (0, "cancelled")
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]
    assert "published" not in job.log
    site.assert_nothing_is_left()

    site.hurry()
    again = site.submit(training(), ours=["--run-id=my run"])
    assert again.ends() == ("COMPLETED", 0)
    assert steps(job.log) + steps(again.log) == ALL_STEPS


def test_a_new_submission_is_a_new_run(any_site):
    job = any_site.submit(training())
    job.trains()
    any_site.slurm("scancel", job.id)
    job.ends()
    assert_finishes_with_each_step_once(any_site.submit(training()))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_failed_job_names_its_first_failure_and_is_not_requeued(site, shape):
    line = SHAPES[shape].replace("PROGRAM", "counter.py").replace("srun", "srun --kill-on-bad-exit")
    job = site.submit(batch_script(line, "echo this line hides the exit code"))
    job.trains()
    (site.folder / "fail 1").touch()
    state, code = job.ends()
    assert (state, job.state.restarts) == ("FAILED", 0)
    assert code == 1
    assert re.search(r"job \d+: outcome=failed exit=1 .*rank 1 .*OSError: shard 17 is truncated", job.log)
    failure = job.status["firstFailure"]
    assert (failure["rank"], failure["message"]) == (1, "OSError: shard 17 is truncated")
    assert "first failure: rank 1 on task" in site.ours("status", job.id).stdout
    site.assert_nothing_is_left()


def most_requeues(count):
    return "" if IS_OLD else f"MaxBatchRequeue={count}"


def test_a_job_outlives_more_preemptions_in_grace_than_slurm_allows_and_then_runs_only_once(
    make_site, tracking
):
    """Slurm would hold it after MaxBatchRequeue, and runs a job that has requeued itself once more."""
    site = make_site(tracking=tracking, grace=60, more=most_requeues(3))
    job = site.submit(training())
    for start in range(4):
        job.trains(start)
        site.preempt()
    job.trains(start=4)
    assert_finishes_with_each_step_once(job)
    assert outcomes(job) == [*["requeued"] * 4, "completed"]
    assert ("has ended already, as completed, so this start does nothing" in job.log) != IS_OLD


def test_a_job_that_is_cancelled_while_it_saves_for_a_preemption_does_not_come_back(make_site, tracking):
    site = make_site(tracking=tracking, grace=60, more=most_requeues(1))  # So we would requeue it.
    job = site.submit(training(), ours=["--checkpoint-every=off"])
    job.trains()
    (site.folder / "hold").touch()
    site.preempt()
    job.says("finish their step and save")
    site.slurm("scancel", job.id)
    (site.folder / "hold").unlink()
    assert job.ends()[0] in ("CANCELLED", "PREEMPTED")
    assert job.state.restarts == 0
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]


def test_a_job_that_its_partition_cancels_when_it_is_preempted_saves_and_promises_no_more(make_site):
    site = make_site(more="PartitionName=spot Nodes=ALL PriorityTier=1 PreemptMode=CANCEL GraceTime=60")
    job = site.submit(training(), "--partition=spot")
    job.trains()
    site.preempt()
    assert job.ends()[0] == ("FAILED" if IS_OLD else "PREEMPTED")
    assert (outcomes(job), job.state.restarts) == (["interrupted"], 0)
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]


def test_our_requeue_does_not_bring_back_a_job_that_was_just_cancelled_as_a_plain_one_does(any_site):
    job = any_site.submit(batch_script("echo started", "sleep 600"), stock=True)
    job.says("started")
    any_site.slurm("scancel", job.id)
    any_site.control.requeue(job.id, has_ended=False)
    assert job.ends()[0] == "CANCELLED"
    any_site.slurm("scontrol", "requeue", job.id)
    assert job.state.restarts == 1


def test_a_job_goes_on_from_its_last_checkpoint_when_a_node_fails(make_site, tracking):
    site = make_site(tracking=tracking, nodes=3, kill_wait=5)
    job = site.submit(training(), ours=["--checkpoint-every=1s"])
    until(lambda: steps(job.log) and job.status["lastCheckpoint"], "a timed save", period=0.5)
    lost = [psutil.Process(site.cluster.daemons["node2"].pid)]
    lost += [each for each in site.job_processes() if each.environ().get("SLURMD_NODENAME") == "node2"]
    for each in lost:
        each.suspend()
    site.slurm("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    job.trains(start=1)
    for each in lost:
        each.kill()
    site.hurry()
    assert job.ends() == ("COMPLETED", 0)
    first, second = job.status["starts"]
    assert second["resumedStep"] == first["checkpoints"][-1]["step"]
    assert steps(job.log)[-(2000 - second["resumedStep"]) :] == ALL_STEPS[second["resumedStep"] :]


def test_a_script_with_no_srun_is_protected_too(site):
    job = site.submit(batch_script("python counter.py", "echo published", directives="--nodes=1"))
    job.trains()
    site.preempt()
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)


def test_a_step_that_has_finished_is_not_trained_again_and_a_piped_one_keeps_its_log(site):
    first = "(cd first && srun python ../counter.py | sed 's/^step/first/')"
    (site.folder / "first").mkdir()
    (site.folder / "first/hurry").touch()
    job = site.submit(batch_script("set -e", first, "srun python counter.py", "echo published"))
    job.trains()
    site.preempt()
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)
    assert len(re.findall(r"^first \d+$", job.log, re.MULTILINE)) == 2000


def test_a_step_for_each_node_saves_as_one_job(site):
    launch = "torchrun --nnodes=2 --node_rank=$rank --master_addr=localhost --master_port=$MASTER_PORT"
    lines = [
        "for rank in 0 1; do",
        f"  srun -N1 -n1 -w node$((rank + 1)) {launch} counter.py &",
        "done",
        "wait",
    ]
    job = site.submit(batch_script(*lines, "echo published"))
    job.trains()
    site.preempt()
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)


def test_tasks_that_each_train_alone_each_resume_their_own_checkpoint(site):
    """They share a folder, and each has files of its own there."""
    line = (
        "srun bash -c 'RANK=0 WORLD_SIZE=1 python counter.py out task$SLURM_PROCID >> task-$SLURM_PROCID.log'"
    )
    logs = [site.folder / f"task-{task}.log" for task in (0, 1)]
    job = site.submit(batch_script(line))
    until(lambda: all(log.exists() and steps(log.read_text()) for log in logs), "both to train")
    site.preempt()
    job.says("outcome=requeued")
    site.hurry()
    assert job.ends() == ("COMPLETED", 0)
    assert [steps(log.read_text()) for log in logs] == [ALL_STEPS] * 2


def test_sigterm_from_the_script_drains_the_step_and_the_script_goes_on(any_site):
    """Slurm's own srun would kill the step at once."""
    lines = ["srun python counter.py &", "until [ -e stop ]; do sleep 0.1; done", "kill $!", "wait $!"]
    job = any_site.submit(batch_script(*lines, 'echo "srun gave $?"'))
    job.trains()
    (any_site.folder / "stop").touch()
    assert job.ends() == ("COMPLETED", 0)
    assert "srun gave 143" in job.log
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]


def test_the_line_after_a_step_that_was_stopped_from_outside_does_not_run(site):
    job = site.submit(training())
    job.trains()
    site.slurm("scancel", f"--signal={signal.SIGTERM.value}", f"{job.id}.0")
    assert job.ends() == ("FAILED", 143)
    assert "published" not in job.log
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]


@pytest.mark.parametrize("trap", ["'echo cleaned; sleep 0.3; echo up' TERM", "'echo cleaned; echo up' EXIT"])
def test_a_trap_runs_to_its_end_but_the_next_line_does_not(site, trap):
    job = site.submit(batch_script(f"trap {trap}", "srun python counter.py", "echo published"))
    job.trains()
    site.slurm("scancel", job.id)
    job.ends()
    assert job.status["lastCheckpoint"]["step"] == steps(job.log)[-1]
    assert {"cleaned", "up"} <= set(job.log.splitlines())
    assert "published" not in job.log
    site.assert_nothing_is_left()


def test_a_save_that_hangs_is_given_up_before_slurm_kills_the_job(make_site, tracking):
    site = make_site(tracking=tracking, kill_wait=8)
    job = site.submit(training(), ours=["--checkpoint-every=off"])
    job.trains()
    (site.folder / "hold").touch()
    site.slurm("scancel", job.id)
    job.ends()
    assert f"job {job.id}: outcome=cancelled" in job.log
    site.assert_nothing_is_left()


@pytest.mark.long
def test_a_later_job_of_a_run_does_not_begin_a_finished_training_anew(any_site):
    """As in a chain of jobs that were all queued ahead."""
    line = f"srun torchrun --standalone --local-addr=127.0.0.1 {EXAMPLES}/with_transformers.py out 1000"
    jobs = []
    for _ in range(2):
        script = batch_script(line, directives="--nodes=1")
        jobs.append(any_site.submit(script, ours=["--run-id=chain", "--checkpoint-every=1s"]))
        assert jobs[-1].ends() == ("COMPLETED", 0)
    saved = jobs[0].status["lastCheckpoint"]["step"]
    assert steps(jobs[1].log) == list(range(saved + 1, 1001))
