"""The hand-written loops of examples/preemption, unchanged, on real ranks."""

import contextlib
import functools
import signal

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import SCRIPTS, ForkServer, attempts
from tools.toolchain import ROOT

EXAMPLES = ["ddp", "fsdp", "with_accelerate", "own_saves"]
MODULES = ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "accelerate")
STEPS, EPOCHS = 12, 3
TIMED = rank_link.SaveRequest(f"{rank_link.TIMED}1", stop=False)
WITHOUT_US = {"agent": False, "env": {"WITHOUT_US": "1"}}
BEFORE_THE_GUIDES_LOOP = """
import torch, torch.distributed.checkpoint as dcp
from events import event
from hyperpod_graceful_rank import latest, saved, should_save

torch.distributed.init_process_group("gloo")
folder, steps, state = "out", 6, {"done": torch.tensor(0)}
last_step, checkpoint = latest(folder) or (0, None)
if checkpoint:
    dcp.load(state, checkpoint_id=checkpoint)

def train_one_step():
    state["done"] += 1
    event(f"step {state['done']}", show=True)
"""


def example(name):
    return ROOT / f"examples/preemption/{name}.py"


def length(name):
    return str(STEPS if name == "own_saves" else EPOCHS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(ForkServer(tmp_path_factory.mktemp("server"), *MODULES)) as started:
        yield started


@pytest.fixture(scope="module")
def undisturbed(server, tmp_path_factory):
    """The weights after each step of a run without us."""

    @functools.cache
    def weights(name):
        with attempts(server, tmp_path_factory.mktemp(name), SCRIPTS / "watched.py") as start:
            run = start(example(name), "out", length(name), **WITHOUT_US).ends(0)
        assert (len(set(run.lines("weights"))), run.steps[-1]) == (STEPS, STEPS)
        return run.lines("weights")

    return weights


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "watched.py") as start:
        yield lambda name, steps=None, **more: start(example(name), "out", str(steps or length(name)), **more)


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_bit_identical_after_a_drain_and_after_a_killed_node(train, undisturbed, folder, name):
    expected = undisturbed(name)
    first = train(name, events={"update 4": "pause"}).drain_at("update 4")
    assert (first.saved, first.lines("weights")) == ([(4, "drain")], expected[:4])

    second = train(name, events={"update 2": "pause", "update 4": "die"}).paused("update 2")
    assert -signal.SIGKILL in second.request(TIMED).go("update 2").exit_codes()
    assert (second.saved, second.lines("weights")[:3]) == ([(6, "timer")], expected[4:7])

    third = train(name).ends(0)
    assert (third.steps, third.lines("weights")) == ([7, 8, 9, 10, 11, 12], expected[6:])
    assert sorted(path.stem for path in folder.glob("out/**/step-*")) == ["step-12", "step-6"]
    assert second.verdicts | third.verdicts == (set() if name == "own_saves" else {"checked"})


@pytest.mark.long
@pytest.mark.parametrize("world", [3, pytest.param(1, marks=pytest.mark.long)])
def test_fsdp_resumes_on_another_number_of_ranks_with_the_same_global_batches(train, undisturbed, world):
    def sums(lines):
        return [float(line.split()[-1]) for line in lines]

    train("fsdp", events={"update 5": "pause"}).drain_at("update 5")
    resized = train("fsdp", world=world).ends(0)
    assert resized.steps == [6, 7, 8, 9, 10, 11, 12]
    assert f"it was saved by 2 ranks, and there are now {world}" in resized.said[0]
    # Another number of ranks gives slightly other weights, without us too. A step moves the sum by 0.5.
    assert sums(resized.lines("weights")) == pytest.approx(sums(undisturbed("fsdp")[5:]), abs=0.1)


@pytest.mark.long
def test_without_us_it_resumes_from_its_own_last_save(train, undisturbed):
    train("own_saves", steps=5, **WITHOUT_US).ends(0)
    assert train("own_saves", **WITHOUT_US).ends(0).lines("weights") == undisturbed("own_saves")[5:]


@pytest.mark.long
def test_the_guides_asynchronous_save_is_drained_and_resumed(server, folder):
    blocks = (ROOT / "docs/guides/own-loops.md").read_text().split("```")
    (loop,) = (block.removeprefix("python") for block in blocks if "dcp.async_save" in block)
    (folder / "script.py").write_text(BEFORE_THE_GUIDES_LOOP + loop.replace("5000", "2"))
    with attempts(server, folder, folder / "script.py") as start:
        first = start(events={"step 3": "pause"}).drain_at("step 3")
        assert first.saved == [(2, "periodic"), (3, "drain")]
        second = start().ends(0)
    assert (second.steps, second.saved) == ([4, 5, 6], [(4, "periodic"), (6, "periodic")])


def test_the_example_goes_on_from_what_it_saved_before_it_had_us(train, undisturbed):
    train("own_saves", steps=5, **WITHOUT_US).ends(0)
    assert train("own_saves").ends(0).lines("weights") == undisturbed("own_saves")[5:]


def test_the_example_deletes_no_checkpoint_that_it_could_not_find(train, folder):
    (folder / "out").mkdir()
    for step in (70, 80, 90):
        (folder / f"out/step-{step}.pt").write_text("from another script")
    train("own_saves").ends(0)
    assert sorted(path.stem for path in folder.glob("out/step-*")) == [f"step-{n}" for n in (12, 70, 80, 90)]
