"""Ranks that try a resume another way start again in place, so that their launcher sees no failure."""

import json
import shutil

import pytest

from tests.support.gang import complete, gang
from tests.support.marks import long_except
from tests.support.ranks import FRAMEWORKS, SCRIPTS, attempts, drained, lines, steps

AGAIN = "starting the script again"
OPTIONS = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def damaged(server, folder):
    """The checkpoint of step 3 has the optimizer of step 2. Gives the weights that a run ends with."""
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as train:
        expected = train({**OPTIONS, "output_dir": "stock"}, agent=False).ends(0)
        drained(train, OPTIONS, "step 3", run="test")
    shutil.copy(folder / "out/checkpoint-2/optimizer.pt", folder / "out/checkpoint-3")
    return expected.lines("weights")


def assert_resumed_the_one_before(log, weights):
    assert AGAIN in log and "Traceback" not in log, log[-3000:]
    assert (steps(log), lines(log, "weights")) == ([3, 4, 5, 6, 7, 8], weights)
    assert "resumed step 2, checked" in log


@pytest.mark.parametrize(
    "launcher", long_except(["torchrun --nproc-per-node=2", "torchrun --standalone --nproc-per-node=2"])
)
def test_under_torchrun(network, damaged, launcher):
    command = (*launcher.split(), SCRIPTS / "with_transformers.py", json.dumps(OPTIONS))
    node = network.start("node", *command, run=["--checkpoint=auto", "--run-id=test"], environment=FRAMEWORKS)
    node.ends("completed", 0)
    assert_resumed_the_one_before(node.log, damaged)


@pytest.mark.long
def test_under_the_agents_of_two_pods(folder, damaged):
    with gang(folder, SCRIPTS / "with_transformers.py", OPTIONS) as agents:
        complete(agents)
    assert_resumed_the_one_before(agents[0].log, damaged)


@pytest.mark.long
def test_ranks_that_lightning_has_started_itself(network, folder):
    def start(**env):
        command = ("python", SCRIPTS / "lightning_starts_ranks.py", "out")
        run = ["--checkpoint=auto", "--run-id=test"]
        return network.start("node", *command, run=run, environment=FRAMEWORKS, env=env)

    first = start(EVENTS=json.dumps({"begin 3": "pause"})).prints("paused at", 2)
    first.terminate().prints("finish their step and save")
    network.touch("go begin 3")
    first.ends("interrupted", 143)
    (checkpoint,) = folder.rglob("step-3/*.ckpt")
    checkpoint.write_bytes(bytes(checkpoint.stat().st_size))
    second = start()
    second.ends("completed", 0)
    assert (steps(second.log), AGAIN in second.log) == (list(range(1, 9)), True)


def test_an_inexact_resume_is_in_the_closing_line(server, network, folder):
    script, options = SCRIPTS / "mixed_lightning.py", {"closure": True}
    with attempts(server, folder, script) as train:
        drained(train, options, "batch 0.3", run="test", world=1)
    command = ("torchrun", script, json.dumps(options))
    node = network.start("node", *command, run=["--checkpoint=auto", "--run-id=test"], environment=FRAMEWORKS)
    assert "; the resume was inexact: the next step's loss is " in node.ends("completed", 0)
