"""One node under the real torchrun, as PID 1 of a container."""

import json
import os
import signal
import subprocess

import pytest

from hyperpod_graceful.cli import run
from hyperpod_graceful_patch import variables
from tests.support.agent import PROGRAMS, WORKER, training_environ
from tests.support.closing import closing
from tests.support.marks import long_except
from tests.support.ranks import FRAMEWORKS, SCRIPTS, lines, steps

TORCHRUN = ("torchrun", "--nproc-per-node=2")
PATCH = os.path.dirname(run.launcher([])[1])
SHAPES = {
    "tee": "TRAIN 2>&1 | tee tee.log; echo went on",
    "module": "python -m torch.distributed.run --nproc-per-node=2 WORKER; echo went on",
    "python-which": 'python "$(command -v torchrun)" --nproc-per-node=2 WORKER; echo went on',
    "overwritten-pythonpath": "export PYTHONPATH=/nowhere; TRAIN; echo went on",
    "script": "TRAIN; echo went on",
    "trap": "trap 'echo trap ran; exit 9' TERM; TRAIN & wait; echo went on",
    "deaf": "trap '' TERM; TRAIN; echo went on",
    "run-path": "torchrun --nproc-per-node=2 --run-path WORKER; echo went on",
    "logs": "PYTHONUNBUFFERED=1 torchrun --nproc-per-node=2 --tee=3 --log-dir=logs WORKER; echo went on",
    "worker-script": """torchrun --nproc-per-node=2 --no-python sh -c 'python WORKER; echo went on'""",
}


# On a busy node the first worker announces itself before torchrun has started the last.
SLOW_TO_SPAWN = """
import subprocess, sys, time
if sys.argv[0].endswith("torchrun"):
    start = subprocess.Popen._execute_child
    subprocess.Popen._execute_child = lambda *given: (start(*given), time.sleep(0.3))[0]
"""


def in_shell(script, options="--save=0.2"):
    script = script.replace("TRAIN", "torchrun --nproc-per-node=2 WORKER")
    return "bash", "-c", script.replace("WORKER", f"{WORKER} {options}")


@pytest.mark.matrix
def test_torchrun_does_not_see_the_signal_until_the_ranks_have_left(network):
    node = network.start(
        "node", *TORCHRUN, "--max-restarts=3", WORKER, "--save=0", "--save-until=go", "--exit=143"
    )
    node.prints(": training", 2).terminate().prints("got SIGTERM", 2)
    network.touch("go")
    assert node.ends("interrupted", 143) == "2 of 2 workers exited after SIGTERM"
    assert (node.log.count("saved after 1 signal"), node.log.count(": training")) == (2, 2)


@pytest.mark.matrix
def test_a_rank_that_exits_143_early_does_not_get_the_others_killed(network):
    options = ("--save=0", "--save-until=go", "--failed-save=143")
    node = network.start("node", *TORCHRUN, "--max-restarts=3", WORKER, *options).prints(": training", 2)
    node.terminate().wait(lambda: len(node.find("--failed-save=143")) == 2, "the exit of local rank 0")
    network.touch("go")
    node.ends("interrupted", 143)
    assert (node.log.count("saved after 1 signal"), node.log.count(": training")) == (1, 2)


@pytest.mark.long
def test_stock_torchrun_ends_with_a_traceback_and_one(network):
    node = network.start("node", *TORCHRUN, WORKER, "--save=0", stock=True).prints(": training", 2)
    assert node.terminate().exit_code() == 1
    assert "SignalException" in node.log


@pytest.mark.parametrize("name", long_except(SHAPES, "tee", "overwritten-pythonpath"))
def test_nothing_after_the_launcher_runs(network, folder, name):
    command = in_shell(SHAPES[name])
    if name == "script":
        (folder / "train.sh").write_text(command[2])
        command = ("bash", "train.sh")
    node = network.start("node", *command).prints(": training", 2)
    node.terminate().ends("interrupted", 143)
    assert node.log.count("saved after 1 signal") == 2
    assert "went on" not in node.log and "warning" not in node.log
    assert ("trap ran" in node.log) == (name == "trap")


@pytest.mark.matrix
def test_the_cause_is_the_ranks_exception_also_behind_a_pipe_that_hides_it(network):
    script = f"torchrun --nproc-per-node=2 {SCRIPTS}/with_handler.py 2>&1 | tee log"
    node = network.start("node", "bash", "-c", script, env={"EVENTS": json.dumps({"1:begin 2": "full"})})
    assert node.exit_code() == 0
    assert closing(node.log) == ("failed", 0, "rank 1 raised OSError: [Errno 28] No space left on device")
    assert (node.record["outcome"], node.record["report"]["failure"]["rank"]) == ("failed", 1)


def test_a_command_that_finishes_ends_the_container_with_its_own_code(network):
    node = network.start("node", *in_shell("TRAIN && echo went on", "--finish"))
    assert node.ends("completed", 0) == "2 of 2 workers finished"
    assert "went on" in node.log


@pytest.mark.matrix
def test_an_attempt_after_torchruns_own_restart_is_as_protected_as_the_first(network):
    node = network.start("node", *TORCHRUN, "--max-restarts=1", WORKER, "--save=0").prints(": training", 2)
    node.find("--save=0")[-1].kill()
    node.prints(": training", 4).terminate()
    assert node.ends("interrupted", 143) == "2 of 2 workers exited after SIGTERM"
    assert node.record["attempt"] == 1


def test_a_termination_before_training_never_exits_zero(network):
    node = network.start("node", *in_shell("trap 'exit 0' TERM; echo installing; sleep 600 & wait; TRAIN"))
    assert node.prints("installing").terminate().ends("idle", 143) == "no training had started"


def test_a_timed_out_drain_exits_with_the_code_that_the_jobs_rules_retry(network):
    env = {variables.TIMED_OUT_EXIT: "137"}
    node = network.start("node", *TORCHRUN, WORKER, "--ignore", run=["--drain-timeout=1"], env=env)
    node.prints(": training", 2).terminate().ends("timed-out", 137)


@pytest.mark.matrix
def test_ranks_that_all_have_local_rank_zero_are_all_followed(network, folder):
    # Since 2.10 torchrun does this itself, with --virtual-local-rank.
    usage = subprocess.check_output(["torchrun", "--help"], env=training_environ(folder), text=True)
    how = (
        ["--virtual-local-rank"]
        if "--virtual-local-rank" in usage
        else ["--no-python", "env", "LOCAL_RANK=0"]
    )
    (folder / "sitecustomize.py").write_text(SLOW_TO_SPAWN)
    command = ("torchrun", "--nproc-per-node=3", *how, WORKER, "--save=0")
    node = network.start("node", *command, env={"PYTHONPATH": str(folder)}).prints(": training", 3)
    assert node.terminate().ends("interrupted", 143) == "3 of 3 workers exited after SIGTERM"


@pytest.mark.long
def test_a_rank_that_outlasts_the_deadline_is_killed(network):
    node = network.start("node", *TORCHRUN, WORKER, "--ignore", run=["--drain-timeout=1"])
    assert "killed at the deadline" in node.prints(": training", 2).terminate().ends("timed-out", 124)


@pytest.mark.long
def test_a_signal_to_the_commands_process_group_drains(network):
    node = network.start("node", *in_shell("TRAIN; echo went on")).prints(": training", 2)
    os.killpg(node.first.children()[0].pid, signal.SIGTERM)
    node.ends("interrupted", 143)
    assert node.log.count("saved after 1 signal") == 2


@pytest.mark.long
def test_a_signal_to_torchrun_alone_drains_it_and_the_script_goes_on(network):
    node = network.start("node", *in_shell("TRAIN; echo went on with $?")).prints(": training", 2)
    node.find("bin/torchrun")[0].terminate()
    node.ends("interrupted", 0)
    assert node.log.count("saved after 1 signal") == 2
    assert "went on with 143" in node.log


@pytest.mark.long
@pytest.mark.parametrize("then", ["echo uploaded", "TRAIN"])
def test_the_commands_after_finished_training_may_run_but_not_train(network, then):
    node = network.start(
        "node", *in_shell(f"TRAIN; echo over; until [ -e go ]; do :; done; {then}", "--finish")
    )
    node.prints("over").terminate()
    network.touch("go")
    node.ends(*(("interrupted", 143) if then == "TRAIN" else ("completed", 0)))
    assert (node.log.count(": training"), "uploaded" in node.log) == (2, then != "TRAIN")


@pytest.mark.long
def test_dataloader_workers_are_left_alone(network):
    node = network.start("node", *TORCHRUN, PROGRAMS / "loader.py").prints(": training", 2)
    node.terminate().ends("interrupted", 143)
    assert node.log.count(": saved") == 2


@pytest.mark.parametrize("launcher", long_except(["torchrun --nproc-per-node=2", "python"]))
def test_a_transformers_script_saves_and_resumes(network, launcher):
    def start(**env):
        options = {"run": ["--checkpoint=auto", "--run-id=llama"], "environment": FRAMEWORKS, "env": env}
        return network.start(
            "node", "bash", "-c", f"{launcher} {SCRIPTS}/with_transformers.py | cat", **options
        )

    first = start(EVENTS=json.dumps({"begin 3": "pause"})).prints("paused at", 1 + ("torchrun" in launcher))
    first.terminate().prints("finish their step and save")
    network.touch("go begin 3")
    assert first.ends("interrupted", 143).startswith("saved step 3 to ")
    second = start()
    second.ends("completed", 0)
    assert steps(first.log + second.log) == list(range(1, 9))
    assert len(lines(first.log + second.log, "after train")) == 1


@pytest.mark.parametrize(
    "entrypoint", long_except(["exec TRAIN", "TRAIN | cat; echo went on"], "TRAIN | cat; echo went on")
)
def test_a_container_with_no_command_is_drained_by_the_hook(network, entrypoint):
    env = {"PYTHONPATH": f"{PATCH}/boot", variables.PARENT: variables.ALWAYS}
    node = network.start("node", *in_shell(entrypoint), stock=True, env=env).prints(": training", 2)
    node.exec("sh", f"{PATCH}/prestop.sh")
    if entrypoint.startswith("exec"):  # As PID 1 the parent waits for the kubelet's SIGTERM.
        node.terminate()
    assert node.exit_code() == (143 if entrypoint.startswith("exec") else 130)
    assert (node.record["outcome"], node.log.count("saved after 1 signal")) == ("interrupted", 2)
    assert "went on" not in node.log
