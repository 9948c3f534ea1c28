"""Bad checkpoints, a second writer, and ranks that are late."""

import os
import shutil
import struct

import pytest

from hyperpod_graceful_patch.protocol import rank_link, records
from hyperpod_graceful_patch.rank.checkpoints import markers
from tests.support.breaking import with_broken
from tests.support.ranks import ALL_AGREE, SCRIPTS, attempts, drained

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
def test_a_checkpoint_that_fails_its_check_is_passed_by_in_the_same_start(train, folder, damage, why, world):
    options = {**PERIODIC, "save_total_limit": 3}
    drained(train, options, "step 3", world=world)
    damage(folder / "out")
    second = train(options, world=world).ends(0)
    assert (second.steps, second.verdicts) == (ALL_STEPS[2:], {"checked"})
    assert {each.resumed_step for each in second.sent(rank_link.Loop)} == {None, 2}
    ((kind, text),) = second.incidents
    assert (kind, why in text) == (records.CHECKPOINT_PASSED_BY, True)
    assert text.endswith(f"to try it again, delete {folder}/out/checkpoint-3/{markers.BAD}")
    assert sorted(os.listdir(folder / "out")) == [f"checkpoint-{step}" for step in (3, 4, 6, 8)]


def test_the_checkpoint_that_the_script_asks_for_is_never_refused(train, folder):
    options = {**PERIODIC, "save_steps": 1, "resume": "search"}
    drained(train, options, "step 3", world=1)
    other_weights(folder / "out")
    second = train(options, world=1).ends(0)
    assert (second.steps, kinds(second)) == (ALL_STEPS[3:], ["inexact-resume"])
    assert [each.startswith("inexact: model.") for each in second.verdicts] == [True]


def test_a_checkpoint_that_does_not_load_twice_is_passed_by(train, folder):
    drained(train, {}, "step 2")
    optimizer = folder / "out/checkpoint-2/optimizer.pt"
    optimizer.write_bytes(bytes(optimizer.stat().st_size))
    last = train({}).ends(0)
    assert (last.steps, kinds(last), last.restarts) == (ALL_STEPS, ["checkpoint-passed-by"], 2)
    assert last.sent(rank_link.Fresh) == []


def test_a_file_that_only_one_rank_cannot_load_restarts_them_all(train, folder):
    drained(train, PERIODIC, "step 3")
    state = markers.state_file(folder / "out/checkpoint-3", 1)
    state.write_bytes(bytes(state.stat().st_size))
    second = train(PERIODIC).ends(0)
    assert (second.steps, second.verdicts) == (ALL_STEPS[2:], {"checked"})


@pytest.mark.parametrize("error", ["out of memory", "full"])
def test_trouble_that_is_not_the_checkpoints_does_not_count_against_it(train, folder, error):
    drained(train, {}, "step 2", world=1)
    failed = train({}, world=1, events={"begin 3": error}).ends(1)
    assert (failed.restarts, failed.incidents) == (0, [])
    assert train({}, world=1).ends(0).verdicts == {"checked"}


def test_an_error_of_our_own_leaves_the_resume_to_the_framework(server, folder):
    script = with_broken("state.attributes.apply", "with_transformers.py", folder)
    with attempts(server, folder, script) as sabotaged:
        drained(sabotaged, {}, "step 2")
        second = sabotaged({}).ends(0)
    assert (second.steps, second.incidents) == (ALL_STEPS[2:], [])
    (verdict,) = second.verdicts
    assert verdict.startswith("unchecked: hyperpod-graceful raised RuntimeError")


def test_weights_that_were_not_finite_are_passed_by_with_no_restart(case):
    options = {"learning_rate": 1e30}
    case("plain", options, events={"step 4": "pause"}).drain_at("step 4")
    second = case("plain", options).ends(0)
    assert (second.steps, kinds(second), second.restarts) == (ALL_STEPS, ["checkpoint-passed-by"], 0)


@pytest.mark.parametrize(("name", "change"), [("plain", {"ROWS": "24"}), ("stream", {"DATA": "1"})])
def test_other_data_alone_is_a_warning(case, name, change):
    case(name, events={"step 3": "pause"}).drain_at("step 3")
    second = case(name, env=change).ends(0)
    assert (second.steps[0], kinds(second)) == (4, ["inexact-resume"])
    assert second.verdicts == {"inexact: the data differs from what the run read before"}


def test_a_drain_with_no_time_for_a_witness_leaves_at_once_and_the_resume_is_unchecked(train):
    hurried = rank_link.SaveRequest("drain", stop=True, seconds=3.0)
    first = train({}, events={"step 3": "pause"}).paused("step 3").request(hurried).go("step 3").ends(143)
    assert first.lines("finally") == ["finally ran"]
    assert train({}).ends(0).verdicts == {
        f"unchecked: the checkpoint has no witness of its next step; {ALL_AGREE}"
    }


@pytest.mark.parametrize("mishap", ["hang", "full"])
def test_a_witness_that_goes_wrong_costs_neither_the_checkpoint_nor_the_exit(train, mishap):
    first = train({}, events={"step 3": "pause", "1:witness begin 4": mishap}).paused("step 3")
    first.request(rank_link.SaveRequest("drain", stop=True, seconds=9.0)).go("step 3").ends(143)
    assert (first.saved, "Traceback" in first.log, "witness begin 4" in first.log) == (
        [(3, "drain")],
        False,
        True,
    )
    assert train({}).ends(0).steps == ALL_STEPS[3:]


@pytest.mark.parametrize(
    "name",
    [
        markers.NAME,
        markers.BAD,
        markers.FINISHED,
        f"{markers.PREFIX}rank-0.state",
        f"{markers.PREFIX}rank-0.witness",
    ],
)
def test_a_fifo_in_the_place_of_a_file_of_ours_does_not_hang_the_start(train, folder, name):
    drained(train, PERIODIC, "step 3", world=1)
    (folder / "out/checkpoint-3" / name).unlink(missing_ok=True)
    os.mkfifo(folder / "out/checkpoint-3" / name)
    is_needed = name == markers.NAME or name.endswith("state")
    assert train(PERIODIC, world=1).ends(0).steps == ALL_STEPS[3 - is_needed :]


def test_a_run_whose_folder_was_emptied_says_that_it_starts_afresh(train, folder):
    first = drained(train, {}, "step 2", world=1)
    shutil.rmtree(folder / "out")
    second = train({}, world=1).ends(0)
    assert [each.loop for each in second.sent(rank_link.Fresh)] == [
        first.sent(rank_link.Saved)[0].checkpoint.loop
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
    run.request(rank_link.SaveRequest("now", stop=False)).go("step 3").ends(0)
    assert run.saved == [(3, "request")]


@pytest.mark.long
def test_a_supervisor_that_answers_nothing_costs_the_ranks_one_wait(train, folder):
    run = train(PERIODIC, events={"step 1": "pause"}).paused("step 1")
    run.freeze().go("step 1").ends(0)
    assert (run.steps, len(os.listdir(folder / "out"))) == (ALL_STEPS, 4)
