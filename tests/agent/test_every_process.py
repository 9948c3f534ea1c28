"""Signals that do not go to the parent alone: to every process at once, to one rank, and SIGKILL to us."""

import json
import os
import signal

import pytest

from tests.support.agent import PROGRAMS, WORKER
from tests.support.marks import long_except
from tests.support.ranks import FRAMEWORKS, SCRIPTS, lines, steps
from tools.waiting import until

SAVING = {"run": ["--checkpoint=auto", "--run-id=llama"], "environment": FRAMEWORKS}
PAUSES = ("begin 3", "batch 0.4")  # Each script pauses at one of these, in its third step.
PAUSED = {"EVENTS": json.dumps(dict.fromkeys(PAUSES, "pause"))}
TRANSFORMERS = f"""{SCRIPTS}/with_transformers.py '{{"dataloader_num_workers": 1}}'"""
# Each command, its number of ranks, and whether the parent is the first to get the signal.
COMMANDS = {
    "torchrun-tee": (f"torchrun --nproc-per-node=2 {TRANSFORMERS} 2>&1 | tee -a log; echo went on", 2, True),
    "torchrun-parent-last": (f"torchrun --nproc-per-node=2 {TRANSFORMERS}; echo went on", 2, False),
    "python": (f"python {TRANSFORMERS}", 1, False),
    "lightning": (f"torchrun --nproc-per-node=2 {SCRIPTS}/with_lightning.py; echo went on", 2, True),
    "lightning-starts-ranks": (f"python {SCRIPTS}/lightning_starts_ranks.py out; echo went on", 2, False),
}


@pytest.mark.parametrize("name", long_except(COMMANDS, "torchrun-tee", "lightning-starts-ranks"))
def test_sigterm_to_every_process_saves_as_sigterm_to_the_parent_does(network, name):
    command, ranks, parent_first = COMMANDS[name]
    first = network.start("node", "bash", "-c", command, env=PAUSED, **SAVING).prints("paused at", ranks)
    first.terminate_every_process(parent_first).prints("finish their step and save")
    for pause in PAUSES:
        network.touch(f"go {pause}")
    assert first.ends("interrupted", 143).startswith("saved step 3 to ")
    assert "went on" not in first.log

    second = network.start("node", "bash", "-c", command, **SAVING)
    second.ends("completed", 0)
    assert steps(first.log + second.log) == list(range(1, 10 if name == "lightning" else 9))
    assert "resumed step 3, checked" in second.log


def test_under_the_agent_a_scripts_own_save_keeps_its_loader_workers(agent):
    job = agent(PROGRAMS / "loader.py", shape="AGENT; echo went on").trains()
    for process in job.processes():
        process.terminate()
    job.ends("interrupted", 143)
    assert (job.log.count(": saved"), "went on" in job.log) == (2, False)


IN_LOOP = """
import ctypes, os, signal, sys, multiprocessing, threading
from hyperpod_graceful_rank import should_stop
if "handler" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
should_stop()
with multiprocessing.get_context("fork").Pool(1) as pool:  # It ends its workers with SIGTERM.
    pool.map(abs, [1])
print("training", flush=True)
if "handler" in sys.argv:
    threading.Event().wait()
lock = ctypes.create_string_buffer(64)  # As in a collective, no signal brings the main thread back to Python.
for _ in range(2):
    ctypes.CDLL(None).pthread_mutex_lock(lock)
"""


@pytest.mark.parametrize(("how", "code"), [("stuck", 143), ("handler", 7)])
def test_sigterm_to_one_rank_in_its_loop_acts_as_without_us(network, folder, how, code):
    (folder / "train.py").write_text(IN_LOOP)
    node = network.start("node", "python", "train.py", how).prints("training")
    node.find("train.py")[0].terminate()
    node.ends("failed", code)


LOADER = """
import subprocess, time, torch
class Rows(torch.utils.data.Dataset):
    def __getitem__(self, index):
        program = subprocess.Popen(["sleep", "600"])
        program.terminate()
        return program.wait() if index == 0 else time.sleep(600)
batches = iter(torch.utils.data.DataLoader(Rows(), sampler=range(2), num_workers=1))
print("the program ended with", next(batches).item())
"""


def test_a_loader_worker_still_ends_its_programs_and_is_ended_by_its_rank(network, folder):
    (folder / "train.py").write_text(LOADER)
    node = network.start("node", "python", "train.py")
    node.ends("completed", 0)
    assert lines(node.log, "the program ended") == ["the program ended with -15"]


@pytest.mark.parametrize("launcher", long_except(["AGENT", "python WORKER", "torchrun WORKER"], "AGENT"))
def test_if_the_parents_group_is_killed_nothing_trains_on(agent, folder, launcher):
    job = agent(WORKER, ranks=1, shape=f"{launcher.replace('WORKER', WORKER)}; echo went on")
    (job.start() if launcher == "AGENT" else job).prints(": training")
    os.killpg(job.process.pid, signal.SIGKILL)
    until(lambda: not job.processes() and "the parent was killed" in job.log, lambda: f"the end:\n{job.tail}")
    assert "went on" not in job.log
    assert list(folder.glob("hyperpod-graceful-*")) == []


def test_what_a_command_leaves_running_outlives_a_parent_that_ends_properly(agent):
    job = agent(shape="setsid sleep 600 & echo started")
    assert job.exit_code() == 0
    until(lambda: [each.info["cmdline"] for each in job.processes()] == [["sleep", "600"]], "the daemon")
    assert job.log == "started\n"
