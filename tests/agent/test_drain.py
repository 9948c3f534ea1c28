import ctypes
import os
import signal

import pytest

from tests.support.agent import PROGRAMS, WORKER, changed_patch

pytestmark = pytest.mark.matrix

HELD = (WORKER, "--save=0", "--save-until=go")


@pytest.mark.long
def test_a_forty_second_checkpoint_completes_under_a_one_minute_timeout(agent):
    job = agent("--shutdown-timeout=2", WORKER, "--save=40", run=["--drain-timeout", "1m"]).trains()
    job.terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


@pytest.mark.long
def test_dataloader_workers_go_on_serving_batches_after_the_signal(agent):
    job = agent(PROGRAMS / "loader.py").trains()
    job.terminate().ends("interrupted", 143)
    assert job.log.count(": saved") == 2


@pytest.mark.parametrize(
    "script",
    [
        pytest.param('python "$@"; echo "script went on"', marks=pytest.mark.long),
        'python "$@" 2>&1 | tee -a worker.log',
        "trap 'kill $child' TERM; python \"$@\" & child=$!; wait $child; wait $child",
        'uv run --offline --no-project --python "$(command -v python)" python "$@"',
    ],
    ids=["plain", "tee", "forwarding", "uv"],
)
def test_a_worker_behind_a_script_gets_the_signal_once_and_is_waited_for(agent, folder, script):
    from uv import find_uv_bin

    (folder / "worker.sh").write_text(script.replace("uv run", f"{find_uv_bin()} run"))
    job = agent("--no-python", "bash", "worker.sh", *HELD).trains()
    job.terminate().prints("got SIGTERM", 2).terminate()
    assert job.api.state() == "running"
    job.touch("go").ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


@pytest.mark.long
def test_a_script_whose_command_just_dies_does_not_go_on_to_the_next(agent, folder):
    (folder / "worker.sh").write_text(f"python {WORKER}; python {WORKER} --name next")
    job = agent("--no-python", "bash", "worker.sh").trains()
    job.terminate().ends("interrupted", 143)
    assert "next:" not in job.log


@pytest.mark.long
def test_a_worker_that_cannot_be_killed_does_not_keep_the_agent(agent):
    job = agent(WORKER, "--ignore", ranks=1, run=["--drain-timeout", "1"]).trains()
    # A tracer that asks to see the exit holds the process even against SIGKILL, as a driver can.
    seize, detach, trace_exit = 0x4206, 17, 0x40
    ptrace, pid = ctypes.CDLL(None).ptrace, job.worker_pids()[0]
    assert ptrace(seize, pid, None, ctypes.c_void_p(trace_exit)) == 0
    try:
        assert job.terminate().exit_code() == 124
        assert "giving up on what SIGKILL does not end" in job.log
    finally:
        ptrace(detach, pid, None, None)


@pytest.mark.long
def test_what_a_worker_started_is_waited_for_and_then_killed(agent):
    helper = "until [ -e go ]; do sleep 0.05; done; echo uploaded; exec sleep 600"
    job = agent(WORKER, "--save=0", "--spawn", helper, ranks=1, run=["--drain-timeout", "10"]).trains()
    job.terminate().prints("waiting for what they started").touch("go").ends("interrupted", 143)
    assert "uploaded" in job.log
    assert "killing at the deadline: 'sleep'" in job.log


def test_during_the_drain_stop_shortens_nothing_and_start_is_refused(agent):
    job = agent(*HELD, "--exit=143").trains().terminate().prints("got SIGTERM", 2)
    assert job.api.state() == "running"
    assert job.stop().api.state() == "stopping"
    assert job.api.start(faultCount=1) == 409
    job.touch("go")
    seen = set()
    job.wait(lambda: seen.add(job.api.state()) or job.process.poll() is not None, "the exit")
    job.ends("interrupted", 143)
    assert seen <= {"stopping", None}
    assert job.log.count("saved after 1 signal") == 2


def test_a_stop_at_the_same_moment_does_not_cut_the_checkpoint_short(agent, folder):
    # The moment is drawn out, so that this process need not be quick to follow /stop with SIGTERM.
    slow = changed_patch(folder, "launchers/hyperpod/follower.py", "HOLD_SECONDS = 0.3", "HOLD_SECONDS = 300")
    job = agent("--monitor-interval=0.001", WORKER, "--save=1", **slow).trains()
    job.stop().reaches("stopping").terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


@pytest.mark.long
def test_a_stop_that_is_under_way_no_longer_kills_at_its_own_timeout(agent):
    job = agent("--shutdown-signal=SIGTERM", "--shutdown-timeout=8", WORKER, "--save=10").trains()
    job.stop().prints("got SIGTERM", 2).terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


def test_shutdown_drains_like_a_signal(agent):
    job = agent(WORKER, "--save=0.2").trains()
    assert job.api.call("POST", "/shutdown")[0] == 200
    job.ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


def stages(pre, post):
    return (
        *(f"--pre-train-script={WORKER}", f"--pre-train-args=--name pre {pre}"),
        *(f"--post-train-script={WORKER}", f"--post-train-args=--name post {post}"),
    )


@pytest.mark.long
def test_no_stage_starts_after_an_interrupted_pre_train_script(agent):
    job = agent(*stages("--save=0.2", "--finish"), WORKER).start().prints("pre: training")
    assert job.terminate().ends("interrupted", 143) == "the pre-train script exited after SIGTERM"
    assert "rank 0:" not in job.log


def test_the_post_train_script_does_not_start_after_interrupted_training(agent):
    job = agent(*stages("--finish", "--finish"), WORKER, "--save=0.5").start().prints(": training", 3)
    job.terminate().ends("interrupted", 143)
    assert "post:" not in job.log


def test_a_running_post_train_script_is_not_signalled_and_may_finish(agent, folder):
    (folder / "post.sh").write_text(
        f"#!/bin/sh\npython {WORKER} --name post --finish-on=go\nsleep 0.2\necho published"
    )
    (folder / "post.sh").chmod(0o755)
    job = agent("--post-train-script=./post.sh", WORKER, "--finish").start().prints("post: training")
    job.terminate().prints("letting the post-train script finish").touch("go").ends("completed", 0)
    assert "post: finished\npublished" in job.log


@pytest.mark.long
@pytest.mark.since_1_1
def test_a_script_for_elastic_events_checkpoints_on_usr1(agent):
    job = agent(PROGRAMS / "elastic.py", ranks=1, run=["--drain-signal", "usr1"]).trains()
    assert job.terminate().ends("interrupted", 143) == "1 of 1 workers exited after SIGUSR1"
    assert "rank 0: saved" in job.log


@pytest.mark.long
def test_the_users_own_signal_coordination_is_kept(agent):
    mine = {"HYPERPOD_SIGNAL_COORDINATION": "disabled"}
    job = agent(WORKER, "--show", ranks=1, run=["--drain-signal", "usr1"], env=mine).trains()
    assert '"HYPERPOD_SIGNAL_COORDINATION": "disabled"' in job.log


def test_sigint_reaches_workers_although_the_launcher_runs_scripts_in_the_background(agent, folder):
    (folder / "plain.py").write_text(
        "import time\ntry:\n print('rank: training', flush=True); time.sleep(600)\n"
        "except KeyboardInterrupt:\n print('saved')"
    )
    job = agent("plain.py", ranks=1, shape="AGENT; true", run=["--drain-signal=SIGINT"]).trains()
    os.killpg(job.process.pid, signal.SIGINT)  # Ctrl-C
    job.ends("interrupted", 143)
    assert "saved" in job.log
