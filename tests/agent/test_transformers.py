"""The traps of Transformers' Trainer, on two real ranks each."""

import contextlib
import json
import os
import signal

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from hyperpod_graceful_patch.rank.checkpoints import markers
from tests.support.breaking import ERROR, with_broken
from tests.support.ranks import FRAMEWORKS, SCRIPTS, ForkServer, attempts, drained, undisturbed

SCRIPT = SCRIPTS / "with_transformers.py"
MODULES = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
ALL_STEPS = list(range(1, 9))  # an epoch has six
PERIODIC = {"save_strategy": "steps", "save_steps": 2}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
SAVE_NOW = rank_link.SaveRequest("now", stop=False)
IS_VERSION_5 = FRAMEWORKS == "frameworks"


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPT) as start:
        yield start


def checkpoints(folder):
    return sorted(path.name for path in (folder / "out").iterdir() if path.is_dir())


def test_a_drain_inside_an_accumulation_finishes_the_step_and_the_resumed_run_is_identical(train, folder):
    expected = undisturbed(train, folder, {})
    first = drained(train, {}, "substep 3")
    assert (first.steps, first.saved, first.risks) == ([1, 2, 3], [(3, "drain")], {})
    assert first.lines(("on_save", "after", "finally", "atexit")) == [
        "on_save 3",
        "finally ran",
        "atexit ran",
    ]
    assert os.listdir(folder / "out") == ["checkpoint-3"]

    second = drained(train, {}, "step 6")  # the last of its epoch
    assert second.said[0] == f"resuming from step 3: {folder}/out/checkpoint-3"
    assert (second.said[1].split(":")[0], second.verdicts) == ("resumed step 3, checked", {"checked"})
    assert {each.resumed_step for each in second.sent(rank_link.Loop)} == {None, 3}
    third = train({}).ends(0)
    assert first.steps + second.steps + third.steps == ALL_STEPS
    assert third.lines("weights") == expected.lines("weights")
    assert checkpoints(folder) == ["checkpoint-3", "checkpoint-6"]


@pytest.mark.parametrize("chooser", [pytest.param("we", marks=pytest.mark.long), "the script"])
def test_a_run_that_resumes_inside_a_later_epoch_keeps_that_epochs_order(train, folder, chooser):
    options = {"max_steps": 10}
    expected = undisturbed(train, folder, options)
    drained(train, options, "step 7")
    if chooser == "the script":
        (folder / "out/checkpoint-7" / markers.NAME).unlink()  # as from before the annotation
        options["resume"] = True
    resumed = train(options).ends(0)
    assert (resumed.steps, resumed.lines("weights")) == ([8, 9, 10], expected.lines("weights"))


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({**EVALUATING, **PERIODIC, "load_best_model_at_end": True, "save_total_limit": 1}, 4),
        pytest.param({"eval_strategy": "epoch", "save_strategy": "epoch"}, 6, marks=pytest.mark.long),
        pytest.param(
            {**EVALUATING, "save_strategy": "best", "metric_for_best_model": "loss"},
            4,
            marks=pytest.mark.long,
        ),
    ],
    ids=["best-with-a-limit-of-one", "each-epoch", "strategy-best"],
)
def test_a_drain_cuts_an_evaluation_short_and_the_resumed_run_makes_it_up(train, folder, options, step):
    if options["save_strategy"] == "best" and FRAMEWORKS == "frameworks-oldest":
        pytest.skip("that strategy came with 4.47")
    expected = undisturbed(train, folder, options)
    first = drained(train, options, f"evaluating {step} batch 2")
    assert first.lines(f"evaluating {step}")[-1] == f"evaluating {step} batch 2"
    assert first.saved[-1] == (step, "drain")
    second = train(options).ends(0)
    assert first.steps + second.steps == ALL_STEPS
    for start in ("evaluated", "best", "weights"):
        assert first.lines(start) + second.lines(start) == expected.lines(start)
    assert not [name for name in checkpoints(folder) if not name.startswith("checkpoint-")], second.said


def test_a_drain_during_a_periodic_save_uses_that_save(train):
    first = drained(train, PERIODIC, "saving 4")
    assert (first.steps, first.lines("on_save")) == ([1, 2, 3, 4], ["on_save 2", "on_save 4"])
    assert first.saved == [(2, "periodic"), (4, "periodic"), (4, "drain")]


def test_a_drain_before_the_first_update_ends_the_ranks_at_once(train, folder):
    first = train({}, events={"substep 1": "pause"}).paused("substep 1").request().ends(143)
    assert {each.why for each in first.sent(rank_link.Declined)} == {
        "no step had finished, so there was nothing new to save"
    }
    assert os.listdir(folder / "out") == []


def test_a_drain_in_the_last_step_lets_the_run_complete_and_a_restart_adds_no_step(train):
    first = train({}, events={"begin 8": "pause"}).paused("begin 8").request().go("begin 8").ends(0)
    assert (first.steps, first.saved, first.lines("after")) == (ALL_STEPS, [(8, "end")], ["after train"])
    assert first.sent(rank_link.Loop)[-1].state == "finished"
    second = train({}).ends(0)
    assert (second.steps, second.lines("weights")) == ([], first.lines("weights"))


def test_a_request_saves_and_training_goes_on_unchanged(train, folder):
    options = {**EVALUATING, **PERIODIC, "push_to_hub": True}
    expected = undisturbed(train, folder, options)
    moments = ["step 3", "evaluating 4 batch 1"]
    run = train(options, events=dict.fromkeys(moments, "pause"))
    for event in moments:
        run.paused(event).request(rank_link.SaveRequest(event, stop=False)).go(event)
    run.ends(0)
    assert run.saved[1:4] == [(3, "request"), (4, "request"), (4, "periodic")]
    assert run.lines(("evaluated", "weights")) == expected.lines(("evaluated", "weights"))
    assert "pushed checkpoint-3" in run.log  # as a periodic save does
    assert checkpoints(folder) == [f"checkpoint-{step}" for step in (2, 3, 4, 6, 8)]


@pytest.mark.skipif(not IS_VERSION_5, reason="enable_jit_checkpoint came with version 5")
def test_its_own_jit_checkpoint_causes_no_second_save_and_no_hang(train, folder):
    options = {"enable_jit_checkpoint": True, "log_level_replica": "info"}
    run = train(options, events={"step 2": "pause", "step 4": "pause"}).paused("step 2")
    os.kill(run.pids[1], signal.SIGTERM)
    run.wait(lambda: "requesting checkpoint" in run.log, "its timer")
    run.go("step 2").drain_at("step 4")
    assert (run.saved, checkpoints(folder)) == ([(4, "drain")], ["checkpoint-4"])


def test_a_rank_killed_in_a_save_costs_neither_the_last_whole_checkpoint_nor_the_next_start(train, folder):
    options = {**PERIODIC, "save_total_limit": 1, "resume": "search"}
    first = train(options, events={"1:saving 4": "pause"}).paused("saving 4", ranks=1)
    first.wait((folder / "out/checkpoint-4/trainer_state.json").exists, "rank 0's part")
    os.kill(first.pids[0], signal.SIGKILL)
    first.close()
    assert checkpoints(folder) == ["checkpoint-2", "checkpoint-4"]

    second = train(options).ends(0)
    assert second.lines("found") == ["found out/checkpoint-2"]
    assert second.said[0] == f"{folder}/out/checkpoint-4 was left half-written, so it has been deleted"
    assert second.steps == ALL_STEPS[2:]
    assert train(options).ends(0).steps == []
    assert checkpoints(folder) == os.listdir(folder / "out") == ["checkpoint-8"]


@pytest.mark.parametrize(("action", "code"), [("full", 1), ("die", -signal.SIGKILL)])
def test_a_drain_whose_save_fails_says_so_and_the_next_start_uses_the_one_before(train, folder, action, code):
    options = {**PERIODIC, "save_total_limit": 1}
    first = train(options, events={"step 3": "pause", "1:saving 3": action})
    first.paused("step 3").request().go("step 3").ends(143, code)
    assert first.saved == [(2, "periodic")]
    if action == "full":
        full = "OSError: [Errno 28] No space left on device"
        assert first.said == [f"step 3 was not saved to {folder}/out/checkpoint-3: {full}"]
    assert train(options).ends(0).steps == ALL_STEPS[2:]


def test_a_requested_save_that_fails_is_declined_and_training_goes_on(train, folder):
    run = train({}, events={"step 3": "pause", "0:saving 3": "full"})
    run.paused("step 3").request(SAVE_NOW).go("step 3").ends(0)
    assert ["No space left" in each.why for each in run.sent(rank_link.Declined)] == [True, True]
    assert (run.steps, run.saved, checkpoints(folder)) == (ALL_STEPS, [], [])


def test_a_lost_peer_ends_a_draining_rank_inside_its_collective(train):
    run = train({}, events={"1:begin 3": "pause"}).paused("begin 3", ranks=1).request()
    run.tell(rank_link.Broken("pod b is gone")).ends(143)
    assert (run.saved, {each.why for each in run.sent(rank_link.Declined)}) == ([], {"pod b is gone"})


def test_without_a_link_the_script_saves_as_ever_and_a_drain_falls_back_to_the_signal(train, folder):
    run = train({**PERIODIC, "save_total_limit": 1}, events={"step 5": "pause"}, link=False)
    run.paused("step 5").request().wait(lambda: len(run.sent(rank_link.Declined)) == 2, "the answers")
    assert all(each.wants_signal for each in run.sent(rank_link.Declined))
    run.go("step 5").ends(0)
    assert list(run.risks.values()) == [False]
    assert (run.saved, checkpoints(folder)) == ([], ["checkpoint-8"])
    assert list((folder / "out/checkpoint-8").glob(f"{markers.PREFIX}*")) == []


def test_damaged_checkpoints_are_named_and_passed_by(train, folder):
    drained(train, PERIODIC, "step 7")
    (folder / "out/checkpoint-7" / markers.NAME).write_text('{"format": 1, "ru')
    (folder / "out/checkpoint-6/optimizer.pt").write_bytes(b"")
    future = folder / "out/checkpoint-4" / markers.NAME
    future.write_text(json.dumps({**json.loads(future.read_text()), "format": 2}))
    second = drained(train, PERIODIC, "step 3")
    assert sorted(line.split(":")[0] for line in second.said) == [
        *(f"not resuming from {folder}/out/checkpoint-{step}" for step in (4, 6, 7)),
        "resumed step 2, checked",
        "resuming from step 2",
    ]


def test_another_runs_checkpoints_are_neither_resumed_nor_lost_to_a_drain(train, folder):
    train(PERIODIC, run="other").ends(0)
    options = {"save_total_limit": 1}
    first = drained(train, options, "step 4")
    assert first.steps == [1, 2, 3, 4]
    assert drained(train, options, "step 5").steps == [5]
    assert checkpoints(folder) == [f"checkpoint-{step}" for step in (2, 4, 5, 6, 8)]
    assert markers.read(folder / "out/checkpoint-4").run == "other"


def test_the_scripts_own_choice_holds_until_the_run_has_a_checkpoint(train, folder):
    assert train({**PERIODIC, "max_steps": 2, "resume": True}).ends(0).steps == [1, 2]  # on an empty folder
    (folder / "out/checkpoint-2" / markers.NAME).unlink()  # as from before the annotation
    (folder / "out/checkpoint-7").mkdir()  # as enable_jit_checkpoint leaves one
    assert drained(train, {"resume": True}, "step 4").steps == [3, 4]
    overwriting = {} if IS_VERSION_5 else {"overwrite_output_dir": True}
    assert train({"resume": "out/checkpoint-2", **overwriting}).ends(0).steps == [5, 6, 7, 8]


def test_a_new_output_folder_and_another_number_of_ranks_still_resume(train):
    first = drained(train, {"new_folder": True}, "step 3")
    second = train({"new_folder": True}, world=3).ends(0)
    assert first.steps + second.steps == ALL_STEPS
    assert second.said[0].endswith("checkpoint-3; it was saved by 2 ranks, and there are now 3")


@pytest.mark.long
@pytest.mark.parametrize("second_folder", ["out", "out2"])
def test_each_train_call_resumes_only_its_own_checkpoints(train, second_folder):
    options = {"calls": [{"max_steps": 2}, {"output_dir": second_folder, "max_steps": 5}]}
    assert drained(train, options, "step 3").steps == [1, 2, 1, 2, 3]
    assert train(options).ends(0).steps == [1, 2, 4, 5]


def test_save_only_model_is_a_warning_and_a_drain_still_saves_everything(train, folder):
    options = {**PERIODIC, "save_only_model": True}
    expected = undisturbed(train, folder, options)
    first = drained(train, options, "step 4")
    assert [("save_only_model" in text, safe) for text, safe in first.risks.items()] == [(True, True)]
    assert train(options).ends(0).lines("weights") == expected.lines("weights")


@pytest.mark.parametrize(("world", "rows"), [(3, 24), (2, 8)])
def test_an_evaluation_covers_its_data_when_the_ranks_or_the_rows_are_others(train, world, rows):
    # The state of an evaluation's samplers is stored only if its workers live on.
    options = {**EVALUATING, "dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    options |= {"kind": "own sampler", "eval_rows": 24}
    drained(train, options, "step 3")
    second = train({**options, "eval_rows": rows}, world=world).ends(0)
    assert second.steps[0] == 4
    assert len(second.lines("evaluating 4 ")) == rows / (2 * world)


def test_ranks_that_do_not_share_the_folder_are_warned(train, folder):
    (folder / "elsewhere").mkdir()
    run = train({"max_steps": 1}, env={"CWD_1": "elsewhere"}).ends(0)
    assert run.risks == {f"the ranks do not all share the output folder {folder}/out": False}


def test_a_folder_that_cannot_be_written_is_a_warning_and_then_a_true_outcome(train, folder):
    (folder / "out").symlink_to("/proc/sys/kernel")  # read-only for root too
    run = drained(train, {}, "step 2")
    assert [("cannot be written" in text, safe) for text, safe in run.risks.items()] == [(True, False)]
    assert (run.saved, len(run.sent(rank_link.Declined))) == ([], 2)
    assert [line.split(":")[0] for line in run.said] == [f"step 2 was not saved to {folder}/out/checkpoint-2"]


@pytest.mark.parametrize("broken", ["choosing.choose", "markers.sealed", "markers.write"])
def test_an_error_in_our_code_never_stops_training(server, folder, broken):
    with attempts(server, folder, with_broken(broken, SCRIPT, folder)) as train:
        run = train({**PERIODIC, "save_total_limit": 1}).ends(0)
    assert run.steps == ALL_STEPS
    assert any(ERROR in text for text in [*run.risks, *run.said])
    assert checkpoints(folder) == ["checkpoint-8"]
    assert list((folder / "out/checkpoint-8").glob(f"{markers.PREFIX}*")) == []


@pytest.mark.long
def test_trl_with_lora_resumes_identically(folder):
    environment = "fine-tuning" if IS_VERSION_5 else FRAMEWORKS
    server = ForkServer(folder, *MODULES, "trl.trainer.sft_trainer", environment=environment)
    with contextlib.closing(server), attempts(server, folder, SCRIPT) as train:
        options = {"kind": "trl"}
        expected = undisturbed(train, folder, options)
        first = drained(train, options, "substep 3")
        assert (folder / "out/checkpoint-3/adapter_model.safetensors").exists()
        second = train(options).ends(0)
    assert first.steps + second.steps == ALL_STEPS
    assert second.lines("weights") == expected.lines("weights")


@pytest.mark.long
@pytest.mark.skipif(not IS_VERSION_5, reason="only version 5 runs FSDP on CPU ranks")
def test_a_model_that_transformers_shards_but_cannot_resume_is_left_alone(train):
    run = train({"kind": "fsdp", "max_steps": 2}).ends(0)
    assert ["cannot resume a model" in text for text in run.risks] == [True]
    assert (run.steps, run.sent(rank_link.Loop)) == ([1, 2], [])
