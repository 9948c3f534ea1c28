"""Why it ended: exceptions, signals, log rules, stacks, and the early warning."""

import json
import subprocess

import pytest

from tests.support.agent import CLI, PROGRAMS, WORKER, changed_patch
from tests.support.closing import closing
from tests.support.gang import SAVING
from tests.support.ranks import FRAMEWORKS, OFFLINE

pytestmark = pytest.mark.matrix

RAISE = "raise OSError('shard 17\\nis tronqué')"
RECORD = "from torch.distributed.elastic.multiprocessing.errors import record"
LINGER = """import threading, time
def linger():
    threading.main_thread().join()
    print("lingering", flush=True)
    time.sleep(600)"""
SCRIPTS = {
    "record": f"{RECORD}\n@record\ndef main(): {RAISE}\nmain()",
    "own-hook": f"import sys, traceback\nsys.excepthook = traceback.print_exception\n{RAISE}",
    "thread-that-never-ends": f"{LINGER}\nthreading.Thread(target=linger).start()\n{RAISE}",
}


@pytest.fixture
def recorded(agent, folder):
    def launch(*words, **options):
        return agent(*words, env={"HYPERPOD_GRACEFUL_RECORD": str(folder / "record")}, **options)

    return launch


def record(job):
    job.terminate().exit_code()
    return json.loads((job.folder / "record").read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_exception_is_named_and_its_traceback_is_printed_once(recorded, folder, name):
    (folder / "broken.py").write_text(SCRIPTS[name])
    tee = ("--tee=3", f"--log_dir={folder}/logs") if name == "own-hook" else ()
    job = recorded(*tee, "broken.py", ranks=1).start().prints("is tronqué")
    if name == "thread-that-never-ends":
        job.prints("lingering").stop().reaches("ready")
    else:
        job.reaches("faulted")
    ended = record(job)
    assert closing(job.log) == ("failed", 1, "rank 0 raised OSError: shard 17 is tronqué")
    assert (ended["detail"], ended["report"]["failure"]["summary"]) == (closing(job.log)[2], "raised OSError")
    assert job.log.count("Traceback") == 1


def test_the_exception_of_a_rank_below_an_entry_script_is_the_cause(recorded, folder):
    (folder / "broken.py").write_text(RAISE)
    (folder / "entry.py").write_text("import subprocess; subprocess.check_call(['python', 'broken.py'])")
    job = recorded("entry.py", ranks=1).start().reaches("faulted")
    assert record(job)["detail"] == "rank 0 raised OSError: shard 17 is tronqué"


def test_an_exception_that_the_worker_survives_is_no_failure(agent, folder):
    (folder / "broken.py").write_text(RAISE)
    job = agent("--no-python", "sh", "-c", "python broken.py 2>/dev/null; true", ranks=1)
    job.start().reaches("completed").terminate().ends("completed", 0)


@pytest.mark.long
def test_a_fatal_signal_and_a_log_rule_are_named_with_their_last_lines(recorded, folder):
    tee = ("--tee=3", f"--log_dir={folder}/logs")
    failure = record(recorded(*tee, WORKER, "--fail=-11").start().reaches("faulted"))["report"]["failure"]
    assert (failure["kind"], failure["rank"], failure["message"]) == ("signal", 1, "died of SIGSEGV")
    assert failure["lines"][-1].startswith("rank 1: training")

    rule = {"name": "Hang", "logPattern": "never", "expectedStartCutOffInSeconds": "2"}
    job = recorded(*tee, WORKER).trains(log_monitoring_configuration=[rule]).reaches("faulted")
    ended = record(job)
    if "LogHang" in job.log:  # agent 1.0 gives no reason
        assert "LogHang_Hang" in ended["detail"]
        assert ended["report"]["failure"]["lines"][-1].startswith("rank 0: training")
    assert ended["outcome"] == "failed"


def test_a_fault_that_the_agent_shows_is_in_the_outcome_however_soon_the_pod_is_terminated(agent, folder):
    told = 'log.debug("the agent tells the parent %s", message)'
    late = '__import__("time").sleep(getattr(message, "state", "") == "faulted")'
    slow = changed_patch(folder, "launchers/hyperpod/link.py", told, late)
    rule = {"name": "Hang", "logPattern": "never", "expectedStartCutOffInSeconds": "1"}
    job = agent("--tee=3", f"--log_dir={folder}/logs", WORKER, **slow).start(
        log_monitoring_configuration=[rule]
    )
    assert job.reaches("faulted").terminate().exit_code() == 1
    assert closing(job.log)[0] == "failed"


def test_stacks_are_grouped_before_the_kill_even_of_a_rank_that_holds_the_gil(recorded, folder):
    (folder / "stuck.py").write_text(
        "import ctypes, os, signal, time\n"
        "def in_collective(): time.sleep(600)\n"
        "def holds_the_gil():\n"
        "    while True: ctypes.PyDLL(None).sleep(600)\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "os.write(1, b'rank: training\\n')\n"
        "holds_the_gil() if os.environ['RANK'] == '1' else in_collective()"
    )
    job = recorded("stuck.py", ranks=3, run=["--drain-timeout=1"]).trains()
    failure = record(job)["report"]["failure"]
    common, odd = job.log.split("stack of ")[1:]
    assert common.startswith("rank 0, rank 2 (")
    assert "line 2 in in_collective" in common
    assert odd.startswith("rank 1 (")
    assert (failure["kind"], failure["rank"]) == ("deadline", 1)
    assert failure["lines"][-1].endswith("in holds_the_gil")


def test_a_command_that_fails_before_the_agent_says_so_in_a_pod_and_leaves_the_message_to_the_log(folder):
    environ = {"PATH": "/usr/bin:/bin", "HYPERPOD_GRACEFUL_RECORD": str(folder / "record")}
    command = [CLI, "run", "--", "sh", "-c", "echo no such package; exit 3; hyperpodrun"]
    done = subprocess.run(command, env=environ, text=True, capture_output=True, timeout=60)
    assert (done.returncode, *closing(done.stdout)) == (
        3,
        "failed",
        3,
        "the command ended before the agent started",
    )
    assert not (folder / "record").exists()


@pytest.mark.long
def test_ranks_with_no_handler_get_an_early_warning_and_others_do_not(agent, folder):
    hasty = changed_patch(folder, "supervisor/protection.py", "LOOK_SECONDS = 45.0", "LOOK_SECONDS = 5.0")
    options = {"ranks": 1, **hasty}
    handles = agent(PROGRAMS / "entry.py", "call", WORKER, "--save=0", **options).trains()
    agent(WORKER, **options).trains().prints("not protected: the ranks have no handler for SIGTERM")
    handles.terminate().ends("interrupted", 143)
    assert "not protected" not in handles.log


FINALLY = """
import os, torch, transformers
class Announce(transformers.TrainerCallback):
    def on_step_end(self, *_, **__): os.write(1, b"rank 0: training\\n")
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
args = transformers.TrainingArguments("out", max_steps=10**6, use_cpu=True, report_to="none")
rows = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
try:
    result = transformers.Trainer(model, args, train_dataset=rows, callbacks=[Announce()]).train()
finally:
    print(result.metrics)
"""


@pytest.mark.long
def test_an_exception_in_finally_after_the_drains_save_is_no_failure(agent, folder):
    (folder / "train.py").write_text(FINALLY)
    job = agent("train.py", ranks=1, run=SAVING, env=OFFLINE, environment=FRAMEWORKS).start()
    job.wait(lambda: ": training" in job.log, "the first step", 240)
    assert job.terminate().exit_code() == 143
    outcome, _, detail = closing(job.log)
    assert (outcome, detail.startswith("saved step ")) == ("interrupted", True)
    assert detail.endswith("; on the way out, rank 0 raised NameError: name 'result' is not defined")
