"""`resumable()` on real ranks: a run that is drained and resumed equals one that was left alone."""

import contextlib
import signal

import pytest

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import (
    ALL_AGREE,
    SCRIPTS,
    ForkServer,
    assert_resumes_exactly,
    attempts,
    drained,
    undisturbed,
)

MODULES = ("torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp")
RESULTS = ("saw", "weights")
TIMED = rank_link.SaveRequest(f"{rank_link.TIMED}1", stop=False)
UNSAVABLE = """
import torch
from hyperpod_graceful_rank import resumable

class Holder:
    state_dict = lambda self: {"function": print}
    load_state_dict = print

model = torch.nn.Linear(1, 1)
for objects in (
    {"epoch": 3},
    {"totals": {"loss": 0.0, "file": open(__file__)}},
    {"helper": Holder()},
    {"stray": torch.optim.SGD(torch.nn.Linear(1, 1).parameters())},
    {"scaler": None, "totals": {"loss": [torch.ones(1)]}},
):
    try:
        run = resumable("out", model=model, **objects)
    except TypeError as error:
        print("refused:", error)
print("gave", list(run.batches("ab")), len(run.batches("ab")), run.step)
try:
    list(run.steps(1))
except RuntimeError as error:
    print("refused:", error)
"""
PREFETCHING = """
import torch
from events import event
from hyperpod_graceful_rank import resumable

data, total = torch.arange(5), torch.tensor(0)
kept = {"next": data[0], "total": total}
run = resumable("out", kept=kept)
for number in run.steps(4):
    torch.ones(1, requires_grad=True).backward()
    total += kept["next"]
    kept["next"] = data[number + 1]
    event(f"step {number + 1}")
event(f"saw {data.tolist()} {total}", show=True)
"""


def shape(name, options, *moments, world=2, long=False):
    return pytest.param(options, moments, world, id=name, marks=[pytest.mark.long] * long)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(ForkServer(tmp_path_factory.mktemp("server"), *MODULES)) as started:
        yield started


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "with_resumable.py") as start:
        yield start


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("out/hyperpod-graceful/*/step-*"))


@pytest.mark.parametrize(
    ("options", "moments", "world"),
    [
        shape("ddp", {"batch_norm": True, "zeroes_first": True}, "step 2", "step 4", "evaluating 1"),
        shape("accumulation", {"accumulate": 2}, "step 1", "step 2"),
        shape("workers", {"data": "shuffled", "workers": 2}, "step 3", "step 8"),
        shape("fsdp2", {"wrap": "fsdp2", "unused": True, "average": True}, "step 2", "step 4"),
        shape("fsdp1", {"wrap": "fsdp1", "accumulate": 2}, "step 1", "step 4"),
        shape("steps", {"data": "none", "large": 2_000_000}, "step 3"),
        shape("stream", {"data": "stream"}, "step 3", "step 4"),
        shape("lines-before-the-pass", {"data": "list", "schedules_first": True}, "step 6", "step 8"),
        shape("breaks", {"last_index": 2, "last_epoch": 1}, "step 2", "step 3"),
        shape("skipped-update", {"overflows": 1}, "step 1", "step 4"),
        shape("two-optimizers", {"optimizers": 2}, "step 1", "step 6"),
        shape("no-optimizer", {"optimizers": 0, "accumulate": 2}, "step 1", "step 5"),
        shape("two-passes", {"two_passes": True, "data": "shuffled", "asks": True}, "step 7", "step 9"),
        shape("epochs-only", {"reads_itself": True}, "step 2"),
        shape("hsdp", {"wrap": "hsdp", "batch_norm": True}, "step 2", world=4, long=True),
        shape("fsdp1-flat", {"wrap": "fsdp1", "original": False, "average": True}, "step 2", long=True),
        shape("compiled", {"wrap": "compiled"}, "step 2", long=True),
        shape(
            "persistent", {"workers": 2, "persistent": True, "validates": True}, "step 1", "step 6", long=True
        ),
        shape("persistent-at-a-boundary", {"workers": 2, "persistent": True}, "step 4", "step 5", long=True),
    ],
)
def test_a_drained_run_equals_an_undisturbed_one_and_is_checked(train, folder, options, moments, world):
    runs = assert_resumes_exactly(train, folder, [options], list(moments), world)
    assert [(run.verdicts, run.restarts) for run in runs[1:]] == [({"checked"}, 0)] * len(moments)


@pytest.mark.parametrize(
    ("wrap", "world"),
    [
        ("fsdp2", 4),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [("fsdp1", 4), ("fsdp2", 1), ("ddp", 1)]),
    ],
)
def test_another_number_of_ranks_goes_on_with_the_same_global_batches(train, folder, wrap, world):
    # On Gloo, FSDP 2 sums the ranks' gradients and does not average them. Clipping takes that factor out.
    options = {"wrap": wrap, "dropout": 0, "noise": 0, "epochs": 2, "clips": wrap == "fsdp2"}
    (expected,) = undisturbed(train, folder, options).lines("weights")
    drained(train, options, "step 2")
    resized = train(options, world=world).ends(0)
    (verdict,) = resized.verdicts
    assert resized.steps == [3, 4, 5, 6, 7, 8]
    assert verdict.endswith("next step; the weights, the optimizer and the learning rates agree")
    assert float(resized.lines("weights")[0].split()[-1]) == pytest.approx(float(expected.split()[-1]), 1e-5)


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"accumulate": 2, "last_index": 2}], ids=str)
def test_a_drain_gives_up_its_witness_rather_than_end_an_epoch_twice(train, folder, options):
    expected = undisturbed(train, folder, options).lines(RESULTS)
    first, second = drained(train, options, "step 1"), train(options).ends(0)
    assert first.lines(RESULTS) + second.lines(RESULTS) == expected
    assert second.verdicts == {f"unchecked: the checkpoint has no witness of its next step; {ALL_AGREE}"}


def test_it_keeps_the_last_two_checkpoints_and_touches_no_other_file(train, folder):
    foreign = {folder / "out" / name: name for name in ("step-1/model.pt", "checkpoint-2", "latest.json")}
    for path, text in foreign.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    run = train({}, events=dict.fromkeys(("step 1", "step 2", "step 3"), "pause"))
    run.paused("step 1").request(rank_link.SaveRequest("asked", stop=False)).go("step 1")
    run.paused("step 2").request(TIMED).go("step 2").drain_at("step 3")
    assert (run.saved, checkpoints(folder)) == ([(1, "request"), (2, "timer"), (3, "drain")], [2, 3])
    assert (train({}).ends(0).saved, checkpoints(folder)) == ([(12, "end")], [3, 12])
    assert {path: path.read_text() for path in foreign} == foreign
    assert len(list((folder / "out").iterdir())) == len(foreign) + 1


def test_a_kill_in_the_middle_of_a_save_leaves_the_checkpoint_before_it(train, folder):
    expected = undisturbed(train, folder, {}).lines(RESULTS)
    drained(train, {}, "step 2")
    killed = train({}, events={"step 3": "pause", "1:state 3": "die"}).paused("step 3").request()
    assert (killed.go("step 3").exit_codes()[1], killed.saved) == (-signal.SIGKILL, [])
    resumed = train({}).ends(0)
    assert (resumed.lines(RESULTS), resumed.verdicts) == (expected[2:], {"checked"})
    assert checkpoints(folder) == [2, 12]


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_a_timed_save_that_meets_a_full_disk_does_not_cost_the_job(train, folder, wrap):
    run = train({"wrap": wrap}, events={"step 2": "pause"}, env={"LARGEST_FILE_0": "3000"})
    run.paused("step 2").request(TIMED).go("step 2").ends(0)
    assert (run.saved, checkpoints(folder), run.incidents[0][0]) == ([], [], "timed-save-failed")


def test_a_sharded_state_dict_that_raises_on_one_rank_does_not_hold_the_others(train):
    run = train({"wrap": "fsdp2", "state_fails": True, "epochs": 1}).ends(0)
    assert (run.saved, len(run.lines("weights"))) == ([], 1)
    assert run.said[0].endswith("step-4: ZeroDivisionError: division by zero")


def test_a_start_after_the_last_epoch_runs_only_what_follows_the_loop(train, folder):
    expected = undisturbed(train, folder, {}).lines("weights")
    assert -signal.SIGKILL in train({}, events={"after the loop": "die"}).exit_codes()
    again = train({}).ends(0)
    assert (again.lines(RESULTS), again.saved) == (expected, [])


def test_each_stage_of_a_script_has_its_own_checkpoints(train, folder):
    options = {"epochs": 1, "second_stage": True}
    expected = undisturbed(train, folder, options).lines(RESULTS)
    first, second = drained(train, options, "second stage 2"), train(options).ends(0)
    assert (first.saved, "checked" in second.verdicts) == ([(4, "end"), (2, "drain")], True)
    assert first.lines(RESULTS) + second.lines(RESULTS) == expected


def test_a_tensor_that_the_script_replaces_in_a_dict_is_not_written_to(server, folder):
    (folder / "script.py").write_text(PREFETCHING)
    with attempts(server, folder, folder / "script.py") as start:
        first = start(events={"step 2": "pause"}).drain_at("step 2")
        second = start().ends(0)
    assert (first.saved, second.verdicts) == ([(2, "drain")], {"checked"})
    assert second.lines("saw") == ["saw [0, 1, 2, 3, 4] 6"]


def test_a_drain_in_the_last_step_lets_the_script_finish(train):
    run = train({}, events={"step 12": "pause"}).paused("step 12").request().go("step 12").ends(0)
    assert (run.saved, len(run.lines("weights"))) == ([(12, "end")], 1)
    assert [each.requests for each in run.sent(rank_link.Saved)] == [("drain",)] * 2


def test_an_exception_is_no_finish_and_a_break_is(train, folder):
    options = {"last_epoch": 1}
    drained(train, options, "step 2")
    failed = train(options, env={"RAISES": "5"}).ends(1)
    assert (failed.saved, list(folder.rglob("*.finished"))) == ([], [])
    assert failed.sent(rank_link.Loop)[-1].state == "left"
    assert train(options).ends(0).steps == [3, 4, 5, 6, 7, 8]
    assert len(list(folder.rglob("*.finished"))) == 1


def test_another_learning_rate_is_other_training(train):
    drained(train, {}, "step 2")
    other = train({"lr": 0.01}).ends(0)
    assert other.steps[0] == 1
    assert "this is other training, since lr of optimizer0 is 0.01, and was 0.02" in other.said[0]


def test_other_data_makes_the_resume_inexact(train):
    drained(train, {"epochs": 1}, "step 2")
    resumed = train({"epochs": 1}, env={"SHIFT": "0.01"}).ends(0)
    assert resumed.verdicts == {"inexact: the next step has other data"}


def test_a_checkpoint_that_does_not_load_is_passed_by(train, folder):
    drained(train, {}, "step 1")
    drained(train, {}, "step 2")
    (path,) = folder.rglob("step-2/objects.pt")
    path.write_bytes(bytes(path.stat().st_size))
    resumed = train({}).ends(0)
    assert (resumed.steps[0], resumed.verdicts) == (2, {"checked"})


def test_an_optimizer_that_was_not_given_is_named(train):
    options = {"forgets": ["optimizer0", "scheduler"], "epochs": 1}
    first = train(options, events={"step 1": "pause"}).drain_at("step 1")
    assert first.risks == {
        "the AdamW that trains the model was not given to resumable(), so it is not saved": False
    }
    assert "checked" not in train(options).ends(0).verdicts


@pytest.mark.parametrize("how", [{"agent": False}, {"env": {variables.CHECKPOINT: ""}}], ids=["alone", "off"])
def test_with_no_supervisor_or_with_checkpoint_off_it_only_iterates(train, folder, how):
    drained(train, {"accumulate": 2}, "step 1")
    run = train({"accumulate": 2}, **how).ends(0)
    assert (run.steps, run.sent(rank_link.Loop), checkpoints(folder)) == ([1, 2, 3, 4, 5, 6], [], [1])


@pytest.mark.parametrize("agent", [True, False])
def test_what_cannot_be_saved_is_refused_at_once_by_its_keyword(server, folder, agent):
    (folder / "script.py").write_text(UNSAVABLE)
    with attempts(server, folder, folder / "script.py") as start:
        run = start(world=1, agent=agent).ends(0)
    *refusals, second_loop = run.lines("refused:")
    assert [line.split("`")[1] for line in refusals] == ["epoch", "totals", "helper", "stray"]
    assert "'file' is or holds something other than" in refusals[1]
    assert run.lines("gave") == ["gave [(0, 'a'), (1, 'b')] 2 2"]
    assert "loop has already begun" in second_loop
