"""`--checkpoint-on-failure` on a real Slurm."""

import json
import re

import psutil
import pytest

from tests.support.failing_job import SCRIPT
from tests.support.marks import long_except
from tests.support.slurm.site import SHAPES, batch_script, steps

OURS = ["--checkpoint-on-failure", "--checkpoint-every=off"]


def script(shape, **events):
    line = SHAPES[shape].replace("PROGRAM", f"{SCRIPT} lightning batchnorm")
    line = line.replace("srun", "srun --kill-on-bad-exit=1")
    return batch_script(f"export GO=. EVENTS='{json.dumps(events)}' LOCAL_WORLD_SIZE=1", line)


@pytest.mark.parametrize("shape", long_except(list(SHAPES), "tasks"))
def test_the_survivors_save_before_slurm_kills_them_and_the_job_fails_as_ever(site, shape):
    job = site.submit(
        script(shape, **{"0:begin 4": "die", "saving 3": "holds the GIL"}), ours=[*OURS, "--run-id=a"]
    )
    assert job.ends()[0] == "FAILED"
    status = job.status
    assert (status["startCount"], status["firstFailure"]["rank"], status["lastCheckpoint"]["step"]) == (
        1,
        0,
        3,
    )
    assert re.search(r"rank 0 on .* died; the survivors saved step 3", site.ours("status", job.id).stdout)
    again = site.submit(script(shape), ours=[*OURS, "--run-id=a"])
    assert again.ends() == ("COMPLETED", 0) and steps(again.log) == [4, 5, 6, 7, 8]


def lose_first_task(site, *actions):
    job = site.submit(script("tasks", **{"0:begin 4": "pause"}), ours=OURS)
    job.says("paused at")
    lost = [each for each in site.job_processes() if each.environ().get("SLURM_STEP_ID") == "0"]
    lost = [each for each in lost if each.environ().get("SLURM_PROCID") == "0"]
    for action in actions:
        for each in lost:
            action(each)
    (site.folder / "go begin 4").touch()
    return job


def test_the_survivors_of_a_killed_task_save_though_slurm_terminates_them_at_once(site, tracking):
    job = lose_first_task(site, psutil.Process.suspend, psutil.Process.kill)
    # With cgroups, Slurm reports the kill so late that the survivors take it for a lost node.
    assert job.ends()[0] == ("COMPLETED" if tracking == "cgroup" else "FAILED")
    start, *later = job.status["starts"]
    assert len(later) == (tracking == "cgroup")
    assert [(each["step"], each["reason"]) for each in start["checkpoints"]] == [(3, "failure")]


def test_a_job_whose_node_falls_silent_is_requeued_and_goes_on_from_the_survivors_save(site):
    job = lose_first_task(site, psutil.Process.suspend)
    assert job.ends() == ("COMPLETED", 0) and steps(job.log) == [1, 2, 3, 4, 5, 6, 7, 8], job.log
    first, second = job.status["starts"]
    assert (first["end"]["outcome"], first["end"]["cause"], second["resumedStep"]) == (
        "requeued",
        "a lost node",
        3,
    )
    assert [each["kind"] for each in first["incidents"]] == ["rank-lost"]
    assert [(each["step"], each["reason"]) for each in first["checkpoints"]] == [(3, "failure")]
