"""Bad checkpoints, a second writer, and ranks that are late."""

import os
import shutil
import struct

import pytest

from hyperpod_graceful_patch import protocol
from hyperpod_graceful_patch.rank.checkpoints import markers
from tests.support.ranks import SCRIPTS, attempts, drained

PERIODIC = {"save_strategy": "steps", "save_steps": 2}
ALL_STEPS = list(range(1, 9))


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as start:
        yield start


@pytest.fixture
def case(server, folder):
    with attempts(server, folder, SCRIPTS / "transformers_cases.py") as start:
        yield lambda *words, **more: start(*words, world=1, **more)


def kinds(run):
    return [kind for kind, _ in run.incidents]


def other_weights(out):
    shutil.copy(out / "checkpoint-2/model.safetensors", out / "checkpoint-3")


def other_optimizer(out):
    shutil.copy(out / "checkpoint-2/optimizer.pt", out / "checkpoint-3")


def not_finite(out):
    path = out / "checkpoint-3/model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + struct.pack("<f", float("nan")))


@pytest.mark.parametrize(
    ("damage", "why", "world"),
    [
        (other_weights, "in the weights", 2),
        (other_optimizer, "in the optimizer", 1),
        (not_finite, "not finite", 1),
    ],
)
def test_a_checkpoint_that_fails_its_check_costs_one_restart_and_is_kept(train, folder, damage, why, world):
    drained(train, PERIODIC, "step 3", world=world)
    damage(folder / "out")
    second = train(PERIODIC, world=world).ends(1)
    assert second.steps == []
    assert [(kind, why in text) for kind, text in second.incidents] == [(protocol.CHECKPOINT_PASSED_BY, True)]

    third = train({**PERIODIC, "save_total_limit": 1, "resume": "search"}, world=world).ends(0)
    assert (third.steps, third.verdicts) == (ALL_STEPS[2:], {"checked"})
    assert third.incidents[0][1].endswith(f"to try it again, delete {folder}/out/checkpoint-3/{markers.BAD}")
    assert sorted(os.listdir(folder / "out")) == ["checkpoint-3", "checkpoint-8"]


def test_a_checkpoint_that_does_not_load_twice_is_passed_by_and_then_the_scripts_choice_holds(train, folder):
    drained(train, {}, "step 2", world=1)
    optimizer = folder / "out/checkpoint-2/optimizer.pt"
    optimizer.write_bytes(bytes(optimizer.stat().st_size))
    for _ in range(2):
        assert train({}, world=1).ends(1).said[1].startswith(f"{optimizer.parent} did not load")
    last = train({"resume": "out/checkpoint-2"}, world=1).ends(0)
    assert (last.steps, kinds(last), last.sent(protocol.Fresh)) == (ALL_STEPS, ["checkpoint-passed-by"], [])


def test_weights_that_were_not_finite_are_passed_by_with_no_restart(case):
    case("plain", {"learning_rate": 1e30}, events={"step 4": "pause"}).drain_at("step 4")
    second = case("plain").ends(0)
    assert (second.steps, kinds(second)) == (ALL_STEPS, ["checkpoint-passed-by"])


@pytest.mark.parametrize(("name", "change"), [("plain", {"ROWS": "24"}), ("stream", {"DATA": "1"})])
def test_other_data_alone_is_a_warning(case, name, change):
    case(name, events={"step 3": "pause"}).drain_at("step 3")
    second = case(name, env=change).ends(0)
    assert (second.steps[0], kinds(second)) == (4, ["inexact-resume"])
    assert second.sent(protocol.Checked)[-1].verdict == "the data differs from what the run read before"


def test_a_run_whose_folder_was_emptied_says_that_it_starts_afresh(train, folder):
    first = drained(train, {}, "step 2", world=1)
    shutil.rmtree(folder / "out")
    second = train({}, world=1).ends(0)
    assert [each.loop for each in second.sent(protocol.Fresh)] == [
        first.sent(protocol.Saved)[0].checkpoint.loop
    ]


def test_a_start_waits_for_the_pod_that_is_still_saving_and_resumes_what_it_saved(train):
    options = {**PERIODIC, "save_total_limit": 1}
    old = train(options, world=1, events={"step 3": "pause", "saving 3": "pause"})
    old.paused("step 3").request().go("step 3").paused("saving 3")
    new = train(options, world=1)
    new.wait(lambda: any("still saving" in line for line in new.said), "the wait")
    old.go("saving 3").ends(143)
    assert new.ends(0).steps == ALL_STEPS[3:]


@pytest.mark.long
def test_a_rank_that_is_stuck_in_a_periodic_save_holds_the_others_no_longer_than_their_timeout(train):
    run = train({**PERIODIC, "timeout": 8}, events={"1:saving 2": "pause"})
    run.wait(lambda: run.exited(0) is not None, "rank 0's collective timeout")
    assert (run.exited(0), run.saved) == (1, [])


@pytest.mark.long
def test_a_save_that_one_rank_finishes_late_is_still_marked(train, folder):
    options = {**PERIODIC, "timeout": 20, "max_steps": 4}
    run = train(options, events={"1:saving 2": "pause"})
    run.wait(lambda: run.lines("on_save"), "rank 0 to go on").go("saving 2").ends(0)
    assert run.saved == [(2, "periodic"), (4, "periodic")]


@pytest.mark.long
def test_a_rank_that_is_late_for_a_requested_save_is_waited_for(train):
    run = train({}, events={"step 3": "pause", "1:after step 3": "late"}).paused("step 3")
    run.request(protocol.SaveRequest("now", stop=False)).go("step 3").ends(0)
    assert run.saved == [(3, "request")]


@pytest.mark.long
def test_a_supervisor_that_answers_nothing_costs_the_ranks_one_wait(train, folder):
    run = train(PERIODIC, events={"step 1": "pause"}).paused("step 1")
    run.freeze().go("step 1").ends(0)
    assert (run.steps, len(os.listdir(folder / "out"))) == (ALL_STEPS, 4)
