"""The traps of Lightning, on two real ranks each."""

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import ALL_AGREE, FRAMEWORKS, SCRIPTS, attempts, drained, undisturbed

ALL_STEPS = list(range(1, 10))  # an epoch has three, of two batches each
ALL_BATCHES = [f"batch {epoch}.{index}" for epoch in range(3) for index in range(6)]
VALIDATIONS = [f"evaluated {step} on 3 batches" for step in (3, 6, 9)]


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "with_lightning.py") as start:
        yield start


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [{}, {"package": "pytorch_lightning", "max_steps": 9, "max_epochs": -1}],
    ids=["lightning-by-epochs", "pytorch_lightning-by-steps"],
)
def test_every_batch_and_validation_runs_once_wherever_the_drains_come(train, folder, options):
    moments = ["batch 0.2", "evaluating 3 batch 2", "step 4", "evaluating 6 batch 3", "step 7"]
    runs = [drained(train, options, event) for event in moments]
    assert [run.saved for run in runs] == [[(step, "drain")] for step in (2, 3, 4, 6, 7)]
    runs.append(train(options).ends(0))
    assert [step for run in runs for step in run.steps] == ALL_STEPS
    assert [line for run in runs for line in run.lines("batch")] == ALL_BATCHES
    assert [line for run in runs for line in run.lines("evaluated")] == VALIDATIONS
    assert [run.lines(("after", "finally")) for run in runs[-2:]] == [
        ["finally ran"],
        ["after train", "finally ran"],
    ]
    assert [path.parent.name for path in folder.rglob("*.ckpt")] == ["step-7"]
    assert (runs[0].risks, runs[-1].verdicts) == ({}, {"checked"})


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"max_steps": 9, "max_epochs": -1}], ids=["by-epochs", "by-steps"])
def test_a_drain_at_the_end_of_an_epoch_comes_after_its_hooks(train, options):
    first = drained(train, options, "evaluated 3 on 3 batches")
    second = train(options).ends(0)
    assert first.saved == [(3, "drain")]
    assert first.lines("batch") + second.lines("batch") == ALL_BATCHES
    assert first.lines("evaluated") + second.lines("evaluated") == VALIDATIONS


def test_a_periodic_checkpoint_of_an_earlier_version_folder_is_resumed_by_its_own_run_only(train, folder):
    options = {"periodic": {}, "max_steps": 9}
    first = train(options, events={"step 5": "die"})
    first.exit_codes()
    assert first.saved == [(3, "periodic")]
    assert train({**options, "max_epochs": 1}, run="other").ends(0).steps == [1, 2, 3]
    second = train(options).ends(0)
    assert second.steps == ALL_STEPS[3:]
    saved = f"{folder}/out/lightning_logs/version_0/checkpoints/epoch=0-step=3.ckpt"
    assert second.said[0] == f"resuming from step 3: {saved}"


@pytest.mark.long
def test_a_file_that_another_run_wrote_over_is_not_resumed(train):
    options = {"periodic": {"dirpath": "out", "filename": "model", "enable_version_counter": False}}
    train(options, events={"step 5": "die"}).exit_codes()
    train(options, run="other").ends(0)
    assert train(options).ends(0).steps == ALL_STEPS


@pytest.mark.skipif(FRAMEWORKS == "frameworks-oldest", reason="save_on_exception came with 2.5")
def test_save_on_exception_causes_no_second_save(train):
    run = drained(train, {"periodic": {"save_on_exception": True}}, "step 2")
    assert run.lines("saving") == ["saving 2"]


def test_a_drain_before_the_first_update_ends_the_ranks_at_once(train):
    run = train({}, events={"batch 0.1": "pause"}).paused("batch 0.1").request().ends(143)
    assert (run.saved, len(run.sent(rank_link.Declined))) == ([], 2)


def test_requests_save_or_are_declined_and_a_drain_in_the_last_step_completes(train):
    events = {"step 2": "pause", "0:saving 2": "full", "step 4": "pause", "step 9": "pause"}
    run = train({}, events=events)
    for event in ("step 2", "step 4"):
        run.paused(event).request(rank_link.SaveRequest(event, stop=False)).go(event)
    run.paused("step 9").request().go("step 9").ends(0)
    assert {each.id for each in run.sent(rank_link.Declined)} == {"step 2"}
    assert (run.steps, run.saved) == (ALL_STEPS, [(4, "request"), (9, "end")])
    assert train({}).ends(0).steps == []


def test_a_drain_during_a_periodic_save_loses_and_repeats_nothing(train):
    options = {"periodic": {"every_n_train_steps": 2}}
    runs = [drained(train, options, "saving 2"), drained(train, options, "saving 6"), train(options).ends(0)]
    assert [run.saved[-1] for run in runs[:2]] == [(2, "drain"), (6, "drain")]
    assert [line for run in runs for line in run.lines("batch")] == ALL_BATCHES
    assert [line for run in runs for line in run.lines("evaluated")] == VALIDATIONS


@pytest.mark.long
@pytest.mark.skipif(FRAMEWORKS == "frameworks-oldest", reason="it has no FSDP for CPU ranks")
def test_a_model_that_fsdp_shards_is_saved_by_every_rank_and_resumed(train, folder):
    expected = undisturbed(train, folder, {"sharded": True})
    runs = [drained(train, {"sharded": True}, event) for event in ("step 2", "evaluating 6 batch 1")]
    assert len(list(folder.rglob("*.distcp"))) == 2
    runs.append(train({"sharded": True}).ends(0))
    assert [line for run in runs for line in run.lines("batch")] == ALL_BATCHES
    assert (runs[-1].verdicts, runs[-1].lines("weights")) == ({"checked"}, expected.lines("weights"))


@pytest.mark.long
@pytest.mark.parametrize("sharded", [False, True])
def test_the_check_stays_quiet_after_a_resize(train, sharded):
    if sharded and FRAMEWORKS == "frameworks-oldest":
        pytest.skip("it has no FSDP for CPU ranks")
    drained(train, {"sharded": sharded}, "step 4")
    second = train({"sharded": sharded}, world=3).ends(0)
    verdict = f"unchecked: another number of ranks takes another next step; {ALL_AGREE}"
    assert (second.steps, second.verdicts, second.incidents) == (ALL_STEPS[4:], {verdict}, [])


@pytest.mark.parametrize(("world", "rows", "batches"), [(3, 6, 2), (1, 6, 6), (2, 10, 5)])
def test_a_validation_covers_its_data_when_the_ranks_or_the_rows_are_others(train, world, rows, batches):
    drained(train, {"validation_rows": 6}, "step 4")
    second = train({"validation_rows": rows}, world=world).ends(0)
    assert second.lines("evaluated") == [f"evaluated {step} on {batches} batches" for step in (6, 9)]


def test_without_a_link_the_script_saves_as_ever_and_we_leave_no_file(train, folder):
    options = {"periodic": {}, "max_steps": 9}
    expected = undisturbed(train, folder, options).lines("weights")
    run = train(options, link=False).ends(0)
    assert expected and (run.lines("weights"), run.saved) == (expected, [])
    assert [path.name for path in (folder / "out").rglob("*.ckpt")] == ["epoch=2-step=9.ckpt"]
    assert list(folder.rglob("hyperpod-graceful.*")) == []
    assert any("cannot be marked as whole" in text for text in run.said)
