import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import hyperpod_graceful_patch
from tests.support.agent import CLI, WORKER, training_environ
from tests.support.marks import long_except
from tools import toolchain

AWKWARD = ["two words", 'it\'s "quoted"', "$$", "$(HOME)", "*", "", "line\nbreak"]


def seen_by_worker(job):
    seen = json.loads(re.search(r"sees (.*)", job.trains().log)[1])
    return seen["arguments"], seen["environ"], seen["path"]


@pytest.mark.parametrize(
    ("inherited", "shape"),
    [
        (None, None),
        pytest.param("/a:/b", None, marks=pytest.mark.long),
        ("/a", "export PYTHONPATH=/x:$PYTHONPATH; AGENT; true"),
        pytest.param(None, "export PYTHONPATH=$PYTHONPATH:/x; AGENT; true", marks=pytest.mark.long),
        pytest.param("/a", "export PYTHONPATH=/x; AGENT; true", marks=pytest.mark.long),
    ],
)
def test_workers_see_what_they_would_without_us(agent, inherited, shape):
    env = {
        "my.setting": "it's\nodd",
        "with-dash": "$(true)",
        **({"PYTHONPATH": inherited} if inherited else {}),
    }
    jobs = [agent(WORKER, "--show", *AWKWARD, ranks=1, shape=shape, env=env, stock=s) for s in (True, False)]
    (arguments, theirs, their_path), (our_arguments, ours, our_path) = map(seen_by_worker, jobs)
    assert arguments == our_arguments == [word.replace("$$", "$") for word in AWKWARD]  # torch's own doing
    assert our_path == their_path
    differing = {name for name in {*theirs, *ours} if theirs.get(name) != ours.get(name)}
    own = r"HYPERPOD_GRACEFUL_.*|TEST_MARK|MASTER_PORT|.*_PATH|.*_FILE|.*_RUN_ID|PWD|_"
    assert [name for name in differing if not re.fullmatch(own, name)] == []
    jobs[1].terminate().ends("interrupted", 143)


@pytest.mark.parametrize("shape", [None, "export PYTHONPATH=$PWD/mine:$PYTHONPATH; AGENT; true"])
def test_their_sitecustomize_runs_exactly_once_in_each_process(agent, folder, shape):
    (folder / "mine").mkdir()
    mine = "import os, sys\nif 'run' not in sys.argv: os.write(1, b'mine in %d\\n' % os.getpid())"
    (folder / "mine/sitecustomize.py").write_text(mine)  # `run` is a Python too
    job = agent(WORKER, shape=shape, env={} if shape else {"PYTHONPATH": str(folder / "mine")}).trains()
    agent_pid = re.search(r"Started server process \[(\d+)", job.log)[1]
    for pid in (agent_pid, *job.worker_pids()):
        assert job.log.count(f"mine in {pid}\n") == 1
    job.terminate().ends("interrupted", 143)


def assert_ran_as_stock(job, words):
    job.start().reaches("completed").terminate().exit_code()
    assert "SignalException" in job.log
    assert "outcome=" not in job.log
    assert job.log.count(words) == 1


def test_an_agent_with_unknown_internals_runs_as_stock(agent, folder):
    package = next(toolchain.prefix("agent").glob("lib/python3.*/site-packages/hyperpod_elastic_agent"))
    copy = shutil.copytree(package, folder / "newer" / package.name)
    for source in copy.rglob("*.py"):
        source.write_text(source.read_text().replace("_post_train_wg", "_closing_group"))
    job = agent(WORKER, "--finish", env={"PYTHONPATH": str(folder / "newer")}, environment="agent")
    assert_ran_as_stock(job, "[hyperpod-graceful] this agent is not one that the patch knows")
    assert job.log.count("[hyperpod-graceful]") == 1


TORCH_CHANGES = {
    "_close": "del api.MultiprocessContext._close; api.MultiprocessContext._close = lambda s, signal: None",
    "_pc": "api.MultiprocessContext.__init__ = lambda self: None",
    "close": "f = api.SubprocessHandler.close; api.SubprocessHandler.close = lambda s, **k: f(s, **k)",
    "proc": "f = api.SubprocessHandler.__init__; api.SubprocessHandler.__init__ = lambda s, **k: f(s, **k)",
    "argparse": "del argparse._ActionsContainer._remove_action",
}


@pytest.mark.long
@pytest.mark.parametrize("name", long_except(TORCH_CHANGES, "proc"))
def test_a_torch_with_unknown_internals_leaves_the_agent_stock(folder, name):
    change = TORCH_CHANGES[name]
    imports = "import argparse; from torch.distributed.elastic.multiprocessing import api"
    (folder / "sitecustomize.py").write_text(f"import sys\nif 'run' not in sys.argv: {imports}; {change}")
    environ = {**training_environ(folder), "PYTHONPATH": str(folder)}
    command = [CLI, "run", "--", "hyperpodrun", "--help"]
    done = subprocess.run(command, env=environ, text=True, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "this agent is not one that the patch knows" in done.stdout


def test_a_patch_that_cannot_load_leaves_the_agent_stock(agent, folder):
    patch = shutil.copytree(Path(hyperpod_graceful_patch.__file__).parent, folder / "patch")
    (patch / "supervisor/drain.py").write_text("half a file (")
    job = agent(WORKER, "--finish", stock=True, front=["sh", str(patch / "launch.sh")])
    assert_ran_as_stock(job, "[hyperpod-graceful] not protected: the parent cannot start")


def test_an_agent_that_escaped_the_patch_is_never_called_idle(agent):
    shape = "PYTHONPATH= python -m hyperpod_elastic_agent.run ARGS; true"
    job = agent(WORKER, "--save=0.3", shape=shape).trains().terminate()
    assert job.exit_code() == 143
    assert "training ran without the patch" in job.log
    assert job.log.count("saved after 1 signal") == 2
