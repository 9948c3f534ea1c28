"""Workers that are several processes, and what they leave running."""

import shutil
import subprocess

import pytest

from tests.support.agent import PROGRAMS, WORKER
from tests.support.marks import long_except
from tests.support.worker_shapes import WORKER_SHAPES

pytestmark = pytest.mark.matrix

LONG_DRAIN = ["--drain-timeout=1h"]
IN_CI = ("pipe", "mp.spawn", "entry-then-torchrun")  # The unit tests find the ranks of the others.


@pytest.mark.parametrize("shape", long_except(WORKER_SHAPES, *IN_CI))
def test_every_rank_is_signalled_once_and_saves_and_nothing_goes_on(agent, shape):
    words, ranks = WORKER_SHAPES[shape]
    job = agent(*words, WORKER, "--save=0.3", "--exit=143", ranks=1).start().prints(": training", ranks)
    assert job.terminate().ends("interrupted", 143) == "1 of 1 workers exited after SIGTERM"
    assert job.log.count("got SIGTERM") == job.log.count("saved after 1 signal") == ranks
    assert "went on" not in job.log


@pytest.mark.parametrize("shape", long_except(WORKER_SHAPES, "call"))
def test_ranks_with_no_handler_die_at_once_and_have_not_failed(agent, shape):
    words, ranks = WORKER_SHAPES[shape]
    job = agent(*words, WORKER, ranks=1, run=LONG_DRAIN).start().prints(": training", ranks)
    job.terminate().ends("interrupted", 143)
    # A script with the only handler gets the signal itself, and then does as it would on stock.
    assert ("went on" in job.log) == (shape == "forward")
    assert "idle for" not in job.log


@pytest.mark.parametrize("how", ["slow-pipe", "endless-pipe"])
def test_a_script_that_copies_its_ranks_output_is_ended_after_the_last_line(agent, how):
    job = agent(str(PROGRAMS / "entry.py"), how, WORKER, "--save=0", "--lines=1", ranks=1, run=LONG_DRAIN)
    job.start().prints(": training").terminate().ends("interrupted", 143)
    assert "rank 0: line 0" in job.log
    assert "went on" not in job.log


def test_a_nested_launcher_neither_kills_a_slow_save_nor_hides_a_failed_one(agent):
    words, ranks = WORKER_SHAPES["torchrun"]
    job = agent(*words, WORKER, "--save=2", "--failed-save=7", ranks=1).start().prints(": training", ranks)
    assert job.terminate().ends("failed", 7) == "rank 0 exited with code 7"
    # Left to itself, torchrun signals the other rank again as soon as one has failed.
    assert "rank 1: saved after 1 signal" in job.log


@pytest.mark.long
def test_a_save_under_accelerate_outlasts_the_launchers_own_thirty_seconds(agent):
    launch = (
        "--no-python",
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_port=0",
    )
    job = agent(*launch, WORKER, "--save=35", ranks=1, run=LONG_DRAIN, environment="frameworks")
    job.start().prints(": training", 2).terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


@pytest.mark.long
def test_a_script_with_a_dashboard_does_not_go_on_after_its_trainer_is_killed(agent, folder):
    script = f"python {WORKER} --name board --save=0 &\npython {WORKER}\necho published"
    (folder / "worker.sh").write_text(script)
    job = agent("--no-python", "bash", "worker.sh", ranks=1).start().prints(": training", 2)
    assert "had no handler" in job.terminate().ends("interrupted", 143)
    assert "published" not in job.log


def test_a_script_that_saves_for_ranks_that_ignore_the_signal_gets_it_itself(agent, folder):
    trainer = f"(trap '' TERM; exec python {WORKER} --finish-on=stop) &"
    (folder / "worker.sh").write_text(f"trap 'touch stop' TERM\n{trainer}\nwait; wait")
    job = agent("--no-python", "bash", "worker.sh", ranks=1).trains()
    job.terminate().ends("interrupted", 143)
    assert "rank 0: finished" in job.log


@pytest.mark.long
def test_a_pool_gets_no_signal_while_its_rank_saves(agent, folder):
    (folder / "pool.py").write_text(
        "import multiprocessing, signal, time\n"
        "pool = multiprocessing.get_context('fork').Pool(2)\n"
        "pids, asked = [each.pid for each in multiprocessing.active_children()], []\n"
        "signal.signal(signal.SIGTERM, lambda *_: asked.append(1))\n"
        "print('rank: training', flush=True)\n"
        "while not asked: time.sleep(0.01)\n"
        "time.sleep(0.5)\n"
        "print('pool is whole:', sorted(pids) == sorted(p.pid for p in multiprocessing.active_children()))\n"
        "pool.terminate()"
    )
    job = agent("pool.py", ranks=1).trains()
    job.terminate().ends("interrupted", 143)
    assert "pool is whole: True" in job.log


@pytest.mark.long
def test_idlers_get_sigterm_after_the_quiet_period_but_not_while_anything_works(agent, folder):
    # The upload has a session and an environment of its own, and works for longer than the quiet period.
    upload = "for i in $(seq 26); do head -c 200000 /dev/zero >/dev/null; sleep 0.5; done; echo uploaded"
    (folder / "idle.py").write_text(
        "import subprocess, time\n"
        "from concurrent.futures import ProcessPoolExecutor\n"
        "pool = ProcessPoolExecutor(2); list(pool.map(abs, range(8)))\n"
        f"subprocess.Popen(['/bin/sh', '-c', {upload!r}], env={{}}, start_new_session=True)\n"
        "print('rank: training', flush=True); time.sleep(1000)"
    )
    job = agent("idle.py", ranks=1, run=LONG_DRAIN).trains()
    job.terminate().ends("interrupted", 143)
    assert job.log.index("uploaded") < job.log.index("sending SIGTERM to what has been idle for 10s")


@pytest.mark.long
def test_a_background_loop_that_only_prints_does_not_hold_the_pod(agent, folder):
    (folder / "worker.sh").write_text(f'while sleep 0.2; do echo "$(date)"; done &\npython {WORKER} --save=0')
    job = agent("--no-python", "bash", "worker.sh", run=LONG_DRAIN).trains()
    job.terminate().ends("interrupted", 143)
    assert "sending SIGTERM to what has been idle for 10s" in job.log


@pytest.mark.long
def test_an_upload_that_outlives_training_is_waited_for_under_completed(agent, folder):
    upload = "until [ -e go ]; do sleep 0.05; done; echo uploaded"
    (folder / "upload.py").write_text(f"import subprocess; subprocess.Popen({upload!r}, shell=True)")
    job = agent("upload.py").start().reaches("completed")
    job.terminate().prints("waiting for what they started").touch("go").ends("completed", 0)
    assert job.log.count("uploaded") == 2


@pytest.mark.since_1_1  # agent 1.0.0 leaves it running, with us or without
def test_what_a_finished_attempt_left_is_killed_before_the_next(agent, folder):
    (folder / "leave.py").write_text("import subprocess; subprocess.Popen(['sleep', '600'])")
    job = agent("leave.py", ranks=1).start().reaches("completed")
    (left,) = [process for process in job.processes() if process.name() == "sleep"]
    job.stop().reaches("ready").wait(lambda: left not in job.processes(), "the sleep to be killed")


@pytest.mark.long
def test_143_answers_any_drain_signal(agent):
    job = agent(PROGRAMS / "entry.py", "call", WORKER, "--save=0", "--exit=143", run=["--drain-signal=usr1"])
    assert job.trains().terminate().ends("interrupted", 143) == "2 of 2 workers exited after SIGUSR1"


def in_a_pod(state):
    return {"HYPERPOD_GRACEFUL_STATE": str(state), "HYPERPOD_GRACEFUL_RECORD": str(state / "record")}


@pytest.mark.long
def test_workers_that_a_pre_stop_hook_ends_with_zero_have_not_completed(agent, folder):
    post = (f"--post-train-script={WORKER}", "--post-train-args=--name post --finish")
    job = agent(*post, WORKER, "--finish-on=go", env=in_a_pod(folder)).trains()
    job.touch("pod-going").touch("go").prints(": finished", 2).prints("this attempt cannot complete")
    job.wait(lambda: len(job.processes()) == 2, "all but the parent and the agent to exit")
    assert job.api.state() == "running"
    assert "the termination of pod" in job.terminate().ends("interrupted", 143)
    assert "post:" not in job.log


IMPORTS_THE_AGENT = "from hyperpod_elastic_agent.run import main; main()"


def test_a_program_that_imports_the_agent_drains_as_the_agent_does(agent):
    job = agent(WORKER, "--save=0.3", shape=f"python -c '{IMPORTS_THE_AGENT}' ARGS; true").trains()
    assert job.terminate().ends("interrupted", 143) == "2 of 2 workers exited after SIGTERM"
    assert job.log.count("saved after 1 signal") == 2


@pytest.mark.unpatched
def test_such_a_program_without_the_patch_is_never_idle_and_ends_as_stock(agent):
    job = agent(WORKER, "--save=0.3", shape=f"python -E -c '{IMPORTS_THE_AGENT}' ARGS; true")
    job.trains().terminate()
    assert job.exit_code() == 143
    assert job.log.count("saved after 1 signal") == 2
    assert "outcome=" not in job.log


def test_a_full_volume_does_not_change_the_exit_code(agent, folder):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("it cannot make a mount namespace")
    (folder / "state").mkdir()
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none state && exec "$@"', "-"]
    launcher = ["sh", str(PROGRAMS.parents[2] / "sidecar/hyperpod_graceful_patch/launch.sh")]
    fill = ("--no-python", "sh", "-c", "cat /dev/zero >state/full 2>/dev/null; true")
    state = in_a_pod(folder / "state")
    job = agent(*fill, ranks=1, stock=True, front=[*small, *launcher], shape="AGENT | cat", env=state)
    job.start().reaches("completed").terminate().ends("completed", 0)
