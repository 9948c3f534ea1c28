"""LLaMA-Factory and ms-swift fine-tune a pretrained model, and a preemption changes nothing."""

import hashlib
import re

import pytest

from tests.support.fine_tuning.jobs import Node, llamafactory, losses, swift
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

    first = node.run(terminate_after=1)
    (step,) = {int(each) for each in re.findall(r"saved step (\d+) to", first)}
    assert step < len(expected)
    second = node.run()
    assert f"resuming from step {step}:" in second
    assert losses(first) + losses(second) == expected
    assert weights(result()) == expected_weights


@pytest.mark.parametrize(
    ("stage", "kind", "launcher", "ranks"),
    [("sft", "lora", "own", 2), ("rm", "lora", "agent", 1), ("rm", "full", "agent", 1)],
)
def test_llamafactory(folder, model, stage, kind, launcher, ranks):
    node = Node(folder, llamafactory(model, stage, kind), launcher, ranks)
    assert_a_preemption_changes_nothing(node, lambda: folder / "out")


def last_checkpoint(folder):
    """ms-swift makes a folder `vN-TIME` at each start, and its result is the last checkpoint there."""
    return max(max(folder.glob("out/v*")).glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


def test_swift(folder, model):
    assert_a_preemption_changes_nothing(Node(folder, swift(model), "own", 2), lambda: last_checkpoint(folder))


def test_swift_that_links_its_last_checkpoint_even_as_it_is_stopped(folder, model):
    # It also links the best one, and so needs an evaluation.
    node = Node(folder, swift(model, create_checkpoint_symlink=True, split_dataset_ratio=0.1), "agent", 1)
    assert_a_preemption_changes_nothing(node, lambda: max(folder.glob("out/v*")) / "last")


def test_swift_that_starts_from_only_the_weights_of_an_earlier_job(folder, model):
    Node(folder, swift(model, max_steps=1), "agent", 1).run(stock=True)
    earlier = last_checkpoint(folder).rename(folder / "earlier")
    job = swift(model, resume_from_checkpoint=earlier, resume_only_model=True, ignore_data_skip=True)
    assert_a_preemption_changes_nothing(Node(folder, job, "agent", 1), lambda: last_checkpoint(folder))
