"""Transformers' Trainer with DeepSpeed's ZeRO, on real CPU ranks."""

import contextlib
import os

import pytest

from tests.support.ranks import SCRIPTS, ForkServer, attempts, drained, undisturbed

pytestmark = pytest.mark.long

ENVIRONMENT = os.environ.get("DEEPSPEED_ENVIRONMENT", "deepspeed")
MODULES = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "deepspeed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with contextlib.closing(ForkServer(folder, *MODULES, environment=ENVIRONMENT)) as started:
        yield started


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as start:
        yield start


def zero(stage, **more):
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
    # With use_cpu, Accelerate would leave DeepSpeed out.
    return {"use_cpu": False, "deepspeed": {**config, "zero_optimization": {"stage": stage}}, **more}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_drains_in_an_accumulation_and_an_evaluation_leave_the_weights_identical(train, folder, stage):
    options = zero(stage, max_steps=10, eval_strategy="steps", eval_steps=4)
    options |= {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 1}
    expected = undisturbed(train, folder, options)

    runs = [drained(train, options, event) for event in ("substep 3", "evaluating 8 batch 1")]
    assert any((folder / "out").rglob("checkpoint-8/global_step8"))  # DeepSpeed's own shards
    runs.append(train(options).ends(0))
    assert [run.steps for run in runs] == [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10]]
    assert [run.verdicts for run in runs[1:]] == [{"checked"}] * 2
    results = ("evaluated", "weights")
    assert [line for run in runs for line in run.lines(results)] == expected.lines(results)


@pytest.mark.parametrize("stage", [2, 3])
def test_save_only_model_leaves_the_optimizer_in_a_drains_checkpoint(train, stage):
    options = zero(stage, save_only_model=True, save_strategy="steps", save_steps=2)
    options["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    drained(train, options, "step 4")
    assert train(options).ends(0).steps == [5, 6, 7, 8]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_resize_that_deepspeed_would_refuse_passes_the_checkpoint_by_and_keeps_it(train, stage):
    drained(train, zero(stage), "step 3")
    resized = train(zero(stage), world=3).ends(0)
    assert resized.steps[0] == 1
    assert ["only on the 2 ranks that saved it" in text for _, text in resized.incidents] == [True]
    assert train(zero(stage)).ends(0).steps == [4, 5, 6, 7, 8]
