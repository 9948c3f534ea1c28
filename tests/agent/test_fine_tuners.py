"""Real tools fine-tune a pretrained model, and two preemptions change nothing."""

import hashlib
import itertools
import os
import re
from pathlib import Path

import pytest

from tests.support.closing import closing
from tests.support.fine_tuning.jobs import Node, example, llamafactory, losses, swift, trl
from tests.support.rehearsing import rehearse
from tools import models

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]


@pytest.fixture
def model():
    return models.folder(models.SMOLLM2)


def weights(folder):
    """A digest of each file of weights in the folder."""
    found = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    assert found, list(folder.iterdir())
    return found


def assert_a_preemption_changes_nothing(node, result):
    """`result` gives the folder that holds the finished model."""
    expected, expected_weights = losses(node.run(stock=True)), weights(result())
    node.forget()

    logs = [node.run(terminate_after=1), node.run(terminate_after=1), node.run()]
    for before, after in itertools.pairwise(logs):
        (step,) = set(re.findall(r"saved step (\d+) to", before))
        assert f"resumed step {step}, checked" in after, re.findall(r"\[hyperpod-graceful\].*", after)
    assert losses("".join(logs)) == expected
    assert weights(result()) == expected_weights


@pytest.fixture
def examples():
    if "TRANSFORMERS_EXAMPLES" not in os.environ:
        pytest.skip("TRANSFORMERS_EXAMPLES must name examples/pytorch/language-modeling of Transformers 4.57")
    return Path(os.environ["TRANSFORMERS_EXAMPLES"])


def test_run_clm(folder, examples):
    job = example(examples / "run_clm.py", models.folder(models.DISTILGPT2), block_size=32)
    assert_a_preemption_changes_nothing(Node(folder, job, "own", 2), lambda: folder / "out")


def test_run_clm_is_rehearsed_with_a_killed_rank(folder, examples):
    job = example(examples / "run_clm.py", models.folder(models.DISTILGPT2), block_size=32)
    Node(folder, job, "own", 2)  # It writes the job's files.
    command = ("torchrun", "--nproc_per_node=2", examples / "run_clm.py", *job.words)
    options = ("--kill-rank=0", "--compare", "--at-step=2", "--steps=3")
    done = rehearse(folder, *options, "--", *command, environment=job.environment, private=True)
    assert "the survivors saved step 4" in done.stdout, done.stdout[-3000:]
    assert "is bit-identical to the undisturbed one (3 steps after step 4, on 2 ranks)" in done.stdout
    assert done.returncode == 0


def test_run_mlm_with_two_workers(folder, examples):
    options = {"line_by_line": True, "dataloader_num_workers": 2, "mlm_probability": 0.3}
    job = example(examples / "run_mlm.py", models.folder(models.DISTILBERT), **options)
    assert_a_preemption_changes_nothing(Node(folder, job, "own", 2), lambda: folder / "out")


@pytest.mark.parametrize(
    "change", [{"learning_rate": 3e-4}, {"block_size": 16}, {"model_name_or_path": "other"}], ids=str
)
def test_run_clm_with_other_arguments_is_other_training(folder, examples, change):
    model = models.folder(models.DISTILGPT2)
    options = {"block_size": 32, "overwrite_output_dir": True, "max_steps": 4}
    Node(folder, example(examples / "run_clm.py", model, **options), "own", 1).run(terminate_after=1)
    if "model_name_or_path" in change:
        change = {"model_name_or_path": models.folder(models.SMOLLM2)}
    log = Node(folder, example(examples / "run_clm.py", model, **options | change), "own", 1).run()
    assert (len(losses(log)), "this is other training" in log) == (4, True)


@pytest.mark.parametrize(("kind", "options"), [("sft", {}), ("dpo", {"use_peft": True, "lora_dropout": 0.1})])
def test_trl(folder, kind, options):
    job = trl(kind, models.folder(models.DISTILGPT2), **options)
    assert_a_preemption_changes_nothing(Node(folder, job, "own", 2), lambda: folder / "out")


@pytest.mark.parametrize(
    ("stage", "launcher", "ranks", "options"),
    [
        ("sft", "own", 2, {}),
        ("rm", "agent", 1, {}),
        ("pt", "agent", 1, {"cutoff_len": 16}),
        ("dpo", "agent", 1, {}),
        ("kto", "own", 1, {}),
    ],
)
def test_llamafactory(folder, model, stage, launcher, ranks, options):
    node = Node(folder, llamafactory(model, stage, **options), launcher, ranks)
    assert_a_preemption_changes_nothing(node, lambda: folder / "out")


def last_checkpoint(folder):
    """ms-swift makes a folder `vN-TIME` at each start, and its result is the last checkpoint there."""
    return max(max(folder.glob("out/v*")).glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


def test_swift(folder, model):
    assert_a_preemption_changes_nothing(Node(folder, swift(model), "own", 2), lambda: last_checkpoint(folder))


@pytest.mark.parametrize(
    "options",
    [
        {"command": "pt"},
        *({"command": "rlhf", "rlhf_type": kind} for kind in ("dpo", "orpo", "cpo", "rm")),
        {"command": "rlhf", "rlhf_type": "kto", "per_device_train_batch_size": 2},
        {"command": "rlhf", "rlhf_type": "gkd", "teacher_model_type": "llama", "max_completion_length": 8},
        {"command": "rlhf", "rlhf_type": "grpo", "num_generations": 2, "max_completion_length": 8},
    ],
    ids=lambda options: options.get("rlhf_type", "pt"),
)
def test_swifts_other_stages(folder, model, options):
    models_too = {
        "gkd": {"teacher_model": model},
        "grpo": {"reward_funcs": "repetition", "repetition_n_grams": 1},
    }
    job = swift(model, **options, **models_too.get(options.get("rlhf_type"), {}))
    assert_a_preemption_changes_nothing(Node(folder, job, "agent", 1), lambda: last_checkpoint(folder))


def test_swift_that_links_its_last_checkpoint_even_as_it_is_stopped(folder, model):
    # It also links the best one, and so needs an evaluation.
    node = Node(folder, swift(model, create_checkpoint_symlink=True, split_dataset_ratio=0.1), "agent", 1)
    assert_a_preemption_changes_nothing(node, lambda: max(folder.glob("out/v*")) / "last")


def test_swift_that_starts_from_only_the_weights_of_an_earlier_job(folder, model):
    Node(folder, swift(model, max_steps=1), "agent", 1).run(stock=True)
    earlier = last_checkpoint(folder).rename(folder / "earlier")
    job = swift(model, resume_from_checkpoint=earlier, resume_only_model=True, ignore_data_skip=True)
    assert_a_preemption_changes_nothing(Node(folder, job, "agent", 1), lambda: last_checkpoint(folder))


def test_ppo_has_a_loop_of_its_own_which_trains_as_stock_and_is_not_called_saved(folder, model):
    options = {"tuner_type": "full", "save_only_model": True}  # With LoRA, stock's PPO fails under DDP.
    Node(folder, swift(model, "rlhf", rlhf_type="rm", max_steps=1, **options), "agent", 1).run(stock=True)
    reward = last_checkpoint(folder).rename(folder / "reward")
    options |= {"rlhf_type": "ppo", "reward_model": reward, "num_ppo_epochs": 1, "num_sample_generations": 0}
    options |= {"max_completion_length": 4, "num_train_epochs": 1}
    node = Node(folder, swift(model, "rlhf", **options, gradient_accumulation_steps=4), "agent", 1)
    expected = losses(node.run(stock=True)), weights(last_checkpoint(folder))
    node.forget()

    assert closing(node.run(terminate_after=1))[2].endswith("saving nothing")
    assert (losses(node.run()), weights(last_checkpoint(folder))) == expected
