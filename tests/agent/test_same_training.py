"""A checkpoint is resumed only by the training that saved it, whatever the run id and the folder are."""

import json

import pytest

from tests.support.ranks import FRAMEWORKS, SCRIPTS, attempts, drained, steps, undisturbed


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as start:
        yield lambda *words, world=1, **more: start(*words, world=world, **more)


def left_alone(run):
    return [line for line in run.said if line.startswith("this is other training")]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"learning_rate": 0.02}, "learning_rate is 0.02, and was 0.01"),
        ({"seed": 1}, "seed is 1, and was 42"),
        ({"max_steps": 10}, "max_steps is 10, and was 8"),
        ({"per_device_train_batch_size": 1}, "per_device_train_batch_size is 1, and was 2"),
        ({"model_seed": 1}, "the model starts from other weights"),
        ({"rows": 40}, "the number of rows is 40, and was 48"),
        ({"rows_seed": 1}, "the command has changed, and the next step has other data"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_other_training_goes_as_it_would_without_us(train, folder, change, why):
    expected = undisturbed(train, folder, change)
    drained(train, {}, "step 3")
    other = train(change).ends(0)
    assert (other.steps, other.lines("weights")) == (expected.steps, expected.lines("weights"))
    (line,) = left_alone(other)
    assert why in line and f"{folder}/out/checkpoint-3 alone. To go on from it" in line
    # Two trials of a sweep may share a folder, and each goes on from its own.
    assert train({}).ends(0).steps == [4, 5, 6, 7, 8]


def test_a_rate_that_a_variable_gives_counts_too(server, folder):
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as start:
        drained(start, {}, "step 3", world=1, env={"RATE": "0.01"})
        assert start({}, world=1, env={"RATE": "0.03"}).ends(0).steps[0] == 1


@pytest.mark.parametrize(
    "change", [{"logging_steps": 1, "run_name": "other"}, {"save_strategy": "steps", "save_steps": 2}]
)
def test_other_logging_and_saving_is_the_same_training(train, folder, change):
    expected = undisturbed(train, folder, {})
    drained(train, {}, "step 3")
    second = train(change).ends(0)
    assert (second.steps[0], second.verdicts, second.lines("weights")) == (
        4,
        {"checked"},
        expected.lines("weights"),
    )


def test_a_resize_that_keeps_the_global_batch_is_the_same_training(train):
    drained(train, {}, "step 3", world=2)
    assert train({"gradient_accumulation_steps": 4}).ends(0).steps[0] == 4


def test_the_script_may_ask_for_the_checkpoint_of_other_training(train):
    drained(train, {}, "step 3")
    assert train({"max_steps": 10, "resume": "out/checkpoint-3"}).ends(0).steps == list(range(4, 11))


@pytest.mark.parametrize(
    ("change", "first_step"),
    [({"rate": 0.1}, 1), ({"seed": 1}, 1), ({"gradient_clip_val": 0.1}, 1), ({"log_every_n_steps": 1}, 4)],
    ids=str,
)
def test_so_it_is_under_lightning(server, folder, change, first_step):
    with attempts(server, folder, SCRIPTS / "with_lightning.py") as train:
        expected = undisturbed(train, folder, change, world=1)
        drained(train, {}, "step 3", world=1)
        second = train(change, world=1).ends(0)
    assert (second.steps[0], second.lines("weights")) == (first_step, expected.lines("weights"))
    assert len(left_alone(second)) == (first_step == 1)


def test_a_seed_that_the_script_draws_at_each_start_is_the_same_training(server, folder):
    with attempts(server, folder, SCRIPTS / "with_lightning.py") as train:
        drained(train, {"seed": "drawn"}, "step 3", world=1)
        assert train({"seed": "drawn"}, world=1).ends(0).steps[0] == 4


def test_a_run_that_has_completed_trains_again_at_the_next_start(network):
    def start():
        options = json.dumps({"save_strategy": "steps", "save_steps": 4})
        run = ["--checkpoint=auto", "--run-id=llama"]
        node = network.start(
            "node", "python", SCRIPTS / "with_transformers.py", options, run=run, environment=FRAMEWORKS
        )
        node.ends("completed", 0)
        return node.log

    first, second = start(), start()
    assert steps(first) == steps(second) == list(range(1, 9))
    assert "this is other training, since that run has completed" in second
