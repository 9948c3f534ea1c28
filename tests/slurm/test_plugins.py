"""Pyxis's containers and HyperPod's auto-resume. Neither can run here, so each has a stand-in."""

import contextlib
import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

import hyperpod_graceful_patch
from hyperpod_graceful.rehearsal.agent_api import free_port
from hyperpod_graceful_patch import variables
from tests.slurm.test_interruptions import ALL_STEPS, assert_finishes_with_each_step_once
from tests.support.slurm.site import HERE, batch_script, steps
from tools import debian
from tools.waiting import until


def put_before_srun(site, line):
    """The line of shell gets srun's arguments, and the real srun in $SRUN."""
    (folder := site.root / "bin").mkdir()
    (folder / "srun").write_text(f"#!/bin/sh\nSRUN={site.cluster.bin}/srun\n{line}\n")
    (folder / "srun").chmod(0o755)
    site.environ["PATH"] = f"{folder}:{site.environ['PATH']}"


def with_plugins(site):
    put_before_srun(site, f'exec {sys.executable} -I {HERE}/plugins.py "$SRUN" "$@"')


def image(site, path):
    """It has neither our installation nor Slurm's commands."""
    lacks = [Path(hyperpod_graceful_patch.__file__).parents[1], sys.prefix, site.cluster.bin]
    contents = {"busybox": str(debian.programs() / "busybox"), "lacks": list(map(str, lacks)), "path": path}
    (site.folder / "image.sqsh").write_text(json.dumps(contents))
    return "--container-image image.sqsh"


def training_bin(site):
    return next(each for each in site.environ["PATH"].split(":") if Path(each, "torchrun").exists())


@pytest.mark.parametrize("python", ["on PATH", "in an environment that the command activates"])
def test_a_job_in_a_container_saves_and_goes_on_and_keeps_its_own_mounts(make_site, python):
    site = make_site(grace=60)
    with_plugins(site)
    (tools := site.root / "tools").mkdir()
    for name in ("sh", "sed", "env", "mktemp", "rm", "sleep", "grep", "cut"):
        (tools / name).symlink_to(debian.programs() / "busybox" if name != "sed" else "/bin/sed")
    path = f"{training_bin(site)}:{tools}" if python == "on PATH" else str(tools)
    command = f"/bin/bash -c 'PATH={training_bin(site)}:$PATH; python /opt/work/counter.py; echo after'"
    line = f"srun {image(site, path)} --container-mounts {site.folder}:/opt/work {command}"
    job = site.submit(batch_script(line, "echo published"))
    job.trains()
    site.preempt()
    job.trains(start=1)
    assert_finishes_with_each_step_once(job)
    assert job.log.count("after\n") == 2


def test_where_one_task_cannot_read_our_files_training_still_completes(any_site):
    """The other task has a parent, and must not wait for ever for one that runs as stock."""
    patch, busybox = Path(hyperpod_graceful_patch.__file__).parent, debian.programs() / "busybox"
    hide = f'[ $SLURM_PROCID = 0 ] || {busybox} mount -t tmpfs none {patch}; exec "$@"'
    put_before_srun(any_site, f'exec "$SRUN" unshare --mount sh -c {shlex.quote(hide)} - "$@"')
    any_site.hurry()
    job = any_site.submit(batch_script("srun python loop.py"))
    assert job.ends() == ("COMPLETED", 0)
    assert job.log.count("not protected: node2 cannot read") == 1
    assert steps(job.log) == list(range(1, 1501))


def test_where_the_tasks_cannot_reach_our_srun_training_still_completes(any_site):
    closed = f"{variables.STEP_PORT}={free_port()}"
    put_before_srun(any_site, f'{variables.FOR_TASKS}="${variables.FOR_TASKS} {closed}" exec "$SRUN" "$@"')
    any_site.hurry()
    job = any_site.submit(batch_script("srun python loop.py"))
    assert job.ends() == ("COMPLETED", 0)
    assert "not protected: task 0 of node1 cannot reach our srun" in job.log
    assert steps(job.log) == list(range(1, 1501))


def test_the_rerun_of_auto_resume_is_a_new_attempt_that_resumes_and_can_be_drained(any_site):
    site = any_site
    with_plugins(site)
    line = "srun --auto-resume=1 --kill-on-bad-exit python counter.py"
    job = site.submit(batch_script(line, "echo published"), ours=["--checkpoint-every=1s"])
    until(lambda: steps(job.log) and job.status["lastCheckpoint"], "a timed save", period=0.5)
    (site.folder / "replaced").touch()
    for each in site.job_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.environ().get("SLURM_PROCID") == "1":
                each.kill()
    job.says("[Auto Resume]")
    job.trains()
    site.slurm("scancel", job.id)
    assert job.ends()[0] == "CANCELLED"
    (start,) = job.status["starts"]
    rerun = steps(job.log.partition("[Auto Resume]")[2])
    assert (
        start["resumedStep"] and rerun == ALL_STEPS[start["resumedStep"] : start["checkpoints"][-1]["step"]]
    )
