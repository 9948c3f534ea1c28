import json
import socket
import subprocess

from tests.support.agent import CLI, WORKER, training_environ
from tests.support.ranks import steps
from tools.toolchain import ROOT


def rehearse(folder, *words, **more):
    environ = {name: value for name, value in training_environ(folder, **more).items() if name != "NNODES"}
    command = [CLI, "rehearse", *words]
    return subprocess.run(command, env=environ, text=True, capture_output=True, timeout=240)


def test_it_times_a_checkpoint_and_suggests_a_timeout(folder):
    done = rehearse(folder, "--after", "10s", "--", "hyperpodrun", WORKER, "--save=1")
    assert done.returncode == 0, done.stdout
    assert "saved after 1 signal" in done.stdout
    assert "[rehearse] outcome: interrupted\n[rehearse] exit code: 143" in done.stdout
    assert "hyperpod-graceful/drain-timeout: " in done.stdout


def test_it_terminates_a_job_at_its_end_and_exits_one_for_a_failure(folder):
    done = rehearse(folder, "--", "hyperpodrun", WORKER, "--fail=3")
    assert done.returncode == 1
    assert "outcome: failed\n[rehearse] exit code: 3" in done.stdout


def test_with_json_the_jobs_own_output_goes_to_standard_error(folder):
    (folder / "fail.py").write_text("print('loading')\nraise OSError('shard 17 is truncated')\n")
    done = rehearse(folder, "-o", "json", "--", "hyperpodrun", folder / "fail.py")
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"], result["outcome"], result["exit"]) == (1, False, "failed", 1)
    assert "OSError: shard 17 is truncated" in result["detail"]
    assert "loading" in done.stderr


def test_stock_shows_todays_ending(folder):
    done = rehearse(folder, "--stock", "--", "hyperpodrun", WORKER, "--finish")
    assert "SignalException" in done.stderr
    assert "exit code: 1" in done.stdout


def test_the_training_scripts_own_server_options_are_not_the_agents(folder):
    (folder / "serve.py").touch()
    done = rehearse(folder, "--", "hyperpodrun", folder / "serve.py", "--server-host=127.0.0.2")
    assert "outcome: completed" in done.stdout


def test_a_command_that_exits_early_is_reported(folder):
    done = rehearse(folder, "--", "hyperpodrun", "--no-such-option")
    assert done.returncode == 1
    assert "exited with 2 before it was terminated" in done.stdout


def test_a_port_in_use_is_refused_before_anything_is_sent_to_it(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = rehearse(folder, "--", "hyperpodrun", f"--server-port={taken.getsockname()[1]}", WORKER)
    assert done.returncode == 2
    assert "cannot listen" in done.stderr


def test_an_impossible_port_is_named(folder):
    done = rehearse(folder, "--", "hyperpodrun", "--server-port=70000", WORKER)
    assert done.returncode == 2
    assert "cannot listen on 127.0.0.1:70000" in done.stderr


def test_it_says_plainly_that_ranks_with_no_handler_saved_nothing(folder):
    (folder / "sleep.py").write_text("import time\ntime.sleep(600)\n")
    done = rehearse(folder, "--after", "8s", "--", "hyperpodrun", folder / "sleep.py")
    assert "[rehearse] NOTHING WAS SAVED: the ranks died of the signal" in done.stdout
    assert "would fit" not in done.stdout


def test_resume_shows_that_an_unchanged_script_loses_no_step(folder):
    job = ("hyperpodrun", ROOT / "examples/preemption/with_lightning.py", folder / "saved", "10000000")
    options = ("--checkpoint", "auto", "--resume", "--after", "1s")
    done = rehearse(folder, *options, "--", *job, environment="frameworks")
    before, _, after = done.stdout.partition("[rehearse] starting it again")
    last = steps(before)[-1]
    assert f"steps lost: 0 (stopped after step {last}, resumed from step {last})" in after, after[-2000:]
    assert (done.returncode, steps(after)[:1]) in [(0, [last + 1]), (0, [])]
