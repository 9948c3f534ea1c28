import json
import socket

import pytest

from hyperpod_graceful.rehearsal.agent_api import free_port
from tests.support.agent import WORKER
from tests.support.marks import long_except
from tests.support.ranks import steps
from tests.support.rehearsing import processes_in, rehearse, rehearse_script
from tools.toolchain import ROOT

# The script's faults, each named after the part in which it shows, with the step at which it first does.
FAULTS = {"optimizer": 6, "samples": 6, "learningRates": 8, "steps": 9, "state": 15}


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


@pytest.mark.long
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


@pytest.mark.long
def test_it_says_plainly_that_ranks_with_no_handler_saved_nothing(folder):
    (folder / "sleep.py").write_text("import time\ntime.sleep(600)\n")
    done = rehearse(folder, "--after", "8s", "--", "hyperpodrun", folder / "sleep.py")
    assert "[rehearse] NOTHING WAS SAVED: the ranks died of the signal" in done.stdout
    assert "would fit" not in done.stdout


@pytest.mark.long
def test_resume_shows_that_an_unchanged_script_loses_no_step(folder):
    job = ("hyperpodrun", ROOT / "examples/preemption/with_lightning.py", folder / "saved", "10000000")
    options = ("--checkpoint", "auto", "--resume", "--after", "1s")
    done = rehearse(folder, *options, "--", *job, environment="frameworks")
    before, _, after = done.stdout.partition("[rehearse] starting it again")
    last = steps(before)[-1]
    assert f"steps lost: 0 (stopped after step {last}, resumed from step {last})" in after, after[-2000:]
    assert (done.returncode, steps(after)[:1]) == (0, [last + 1])
    assert "[rehearse] the resume's own check: checked" in after


@pytest.mark.long
def test_a_second_start_that_is_other_training_fails(folder):
    options = ("--checkpoint=auto", "--resume", "--after=1s")
    done = rehearse_script(folder, *options, launcher="python", fault="ends at once")
    assert done.returncode == 1
    assert "was saved, but the second start did not resume from it" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(("launcher", "nodes"), [("hyperpodrun", 1), ("torchrun", 1), ("torchrun", 2)])
def test_compare_shows_that_an_unseeded_script_resumes_bit_for_bit(folder, launcher, nodes):
    options = ("--compare", "--at-step=3", "--steps=7", f"--nodes={nodes}")
    done = rehearse_script(folder, *options, launcher=launcher, ranks=2 // nodes)
    assert "is bit-identical to the undisturbed one (7 steps after step 3, on 2 ranks)" in done.stdout
    assert steps(done.stdout) == [*range(1, 11), *range(4, 11)]
    assert (done.returncode, "published" in done.stdout, processes_in(folder)) == (0, False, [])


@pytest.mark.parametrize("case", long_except(["torchrun 1", "hyperpodrun 2"], "torchrun 1"))
def test_compare_shows_that_a_killed_rank_changes_nothing(folder, case):
    launcher, nodes = case.split()
    options = ("--kill-rank=0", "--compare", "--at-step=3", "--steps=4", f"--nodes={nodes}", "-o", "json")
    done = rehearse_script(folder, *options, launcher=launcher, ranks=2 // int(nodes))
    result = json.loads(done.stdout)
    assert (done.returncode, result["stepsLost"], result["checkpoint"]["step"]) == (0, 0, 5), done.stderr[
        -3000:
    ]
    assert [result["comparison"][key] for key in ("steps", "bitIdentical")] == [4, True]
    assert [each["kind"] for each in result["incidents"]] == ["rank-lost"] and processes_in(folder) == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("rank", "ranks", "code", "verdict"),
    [
        (1, 2, 0, "steps lost: 0 (killed after step 5, resumed from step 5)"),
        (2, 2, 1, "NOTHING WAS SAVED: rank 2 was not killed, since its ranks are 0 to 1"),
        (
            0,
            1,
            1,
            "NOTHING WAS SAVED: the survivors of a lost rank cannot save, since there is only one rank",
        ),
    ],
)
def test_a_rank_is_killed_and_the_steps_lost_are_counted(folder, rank, ranks, code, verdict):
    done = rehearse_script(folder, f"--kill-rank={rank}", launcher="torchrun", ranks=ranks)
    assert (done.returncode, f"[rehearse] {verdict}" in done.stdout) == (code, True), done.stdout[-3000:]


@pytest.mark.parametrize("fault", long_except(FAULTS, "optimizer", "state"))
def test_compare_names_the_first_step_and_the_part_that_differ(folder, fault):
    done = rehearse_script(folder, "--compare", "-o", "json", launcher="python", fault=fault)
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"], result["checkpoint"]["step"]) == (1, False, 5), done.stderr
    differences = {each["part"]: each["step"] for each in result["comparison"]["differences"]}
    assert differences[fault] == FAULTS[fault]
    assert f"[rehearse] THE RESUMED RUN DIFFERS, first at step {FAULTS[fault]}: " in done.stderr


@pytest.mark.long
def test_compare_fails_for_a_script_with_no_loop_to_save(folder):
    done = rehearse(folder, "--compare", "--", "hyperpodrun", WORKER, "--finish")
    assert done.returncode == 1
    assert "CANNOT COMPARE: the job ended, and no loop" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize("launcher", long_except(["torchrun", "hyperpodrun", "python"], "torchrun"))
def test_one_of_two_nodes_is_evicted_and_replaced(folder, launcher):
    done = rehearse_script(folder, "--checkpoint=auto", "--nodes=2", "--after=1s", launcher=launcher)
    assert "sending SIGTERM to node 1\n" in done.stdout
    assert (done.returncode, "steps lost: 0 " in done.stdout) == (0, True), done.stdout[-3000:]
    assert steps(done.stdout) == list(range(1, steps(done.stdout)[-1] + 1))


@pytest.mark.long
@pytest.mark.parametrize("stock", [(), ("--stock",)])
def test_an_agent_that_only_a_script_shows_is_started(folder, stock):
    (folder / "start.sh").write_text(f'hyperpodrun "$@" {WORKER} --finish\n')
    address = ("--server-host=127.0.0.1", f"--server-port={free_port()}")
    done = rehearse(folder, *stock, "--", "bash", folder / "start.sh", *address)
    assert "sent /start" in done.stdout and "the job is completed" in done.stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("work", "code", "lines"),
    [
        ("--finish", 0, "outcome: completed\n[rehearse] exit code: 0"),
        ("--fail=3", 1, "outcome: failed\n[rehearse] exit code: 0"),
    ],
)
def test_a_command_that_ends_by_itself_is_judged_by_its_ranks(folder, work, code, lines):
    done = rehearse(folder, "--", "bash", "-c", f"torchrun {WORKER} {work} | cat", private=True)
    assert (done.returncode, lines in done.stdout) == (code, True), done.stdout


@pytest.mark.long
def test_stock_torchrun_is_terminated_too(folder):
    done = rehearse(folder, "--stock", "--after=20s", "--", "torchrun", WORKER, private=True)
    assert "SignalException" in done.stderr
    assert ("exit code: 1" in done.stdout, processes_in(folder)) == (True, [])


@pytest.mark.long
def test_plain_python_that_shows_no_rank_is_terminated_too(folder):
    done = rehearse(folder, "--after=1s", "--", "python", "-c", "import time, torch; time.sleep(600)")
    assert "NOTHING WAS SAVED: the ranks died of the signal" in done.stdout, done.stdout
