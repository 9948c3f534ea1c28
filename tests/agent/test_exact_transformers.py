"""A resumed Trainer takes the same samples, at the same rates, to the same model as an undisturbed one."""

import pytest

from tests.support.marks import long_except
from tests.support.ranks import FRAMEWORKS, SCRIPTS, assert_resumes_exactly, attempts

SCRIPT = SCRIPTS / "transformers_cases.py"
PERIODIC = {"save_strategy": "steps", "save_steps": 5}
long = pytest.mark.long
has_short_steps = pytest.mark.skipif(FRAMEWORKS == "frameworks-oldest", reason="in 4.46 a step spans epochs")
has_seeded_masks = pytest.mark.skipif(FRAMEWORKS == "frameworks-oldest", reason="4.46 takes no seed")


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPT) as start:
        yield start


def case(name, *moments, options=None, world=1, marks=()):
    label = "-".join(map(str, [name, *(options or ()), *[world] * (world > 1)]))
    return pytest.param([name, options or {}], moments, world, id=label, marks=marks)


@pytest.mark.parametrize(
    ("words", "moments", "world"),
    [
        case("stream", "step 7", "step 10", "step 13"),
        case("stream", ("die", "step 7"), ("die", "step 12"), options=PERIODIC, marks=long),
        case("stream", "step 4", "step 7", options={"gradient_accumulation_steps": 2}, marks=has_short_steps),
        case("shuffled_stream", "step 2", "step 5", world=2),
        case("short_step", "step 4", "step 7", marks=has_short_steps),
        case("random_collator", "step 2", "step 5"),
        case("seeded_masks", "step 2", "step 7", marks=has_seeded_masks),
        case("seeded_masks", "step 3", options={"dataloader_num_workers": 2}, marks=has_seeded_masks),
        case("other_device", "step 3"),
        case("large_tables", "step 3", "step 5"),
        case("slow_stream", "step 7", world=2, marks=long),
        case("epoch_cut_short", "step 3", "step 5", marks=long),
        case("early_stopping", "step 5", "evaluating 6"),
        case("early_stopping", ("die", "step 5"), world=2, marks=long),
        case("unfreezing", "step 3", "step 6"),
        case("averaging", "step 2", "evaluating 4"),
        case("teacher", "step 4"),
        case("teacher", "step 4", world=2, marks=long),
        case("tied_weights", "step 4"),
        case("renamed_weights", "step 4", world=2),
        case("bf16", "step 4"),
        case("own_sampler", "step 2", "step 5", "step 7", marks=long),
        case("own_loader", "step 5", options=PERIODIC, marks=long),
        case("own_loader", "step 2", "step 7", marks=long),
        case("plain", "step 4", options={"ignore_data_skip": True}, marks=long),
        case("plain", ("die", "step 11"), options={**PERIODIC, "max_steps": 13, "eval_strategy": "epoch"}),
        case(
            *("plain", "evaluating 4", "step 10", "step 12"),
            options={
                "dataloader_persistent_workers": True,
                "dataloader_num_workers": 1,
                "max_steps": 14,
                "eval_strategy": "steps",
                "eval_steps": 4,
            },
            marks=long,
        ),
    ],
)
def test_a_resumed_run_is_the_undisturbed_run(train, folder, words, moments, world):
    assert_resumes_exactly(train, folder, words, moments, world)


@pytest.mark.parametrize(
    "name",
    long_except(
        ["lora_with_norms", "lora_with_a_new_pooler", "adalora", "two_adapters", "dpo", "grpo"],
        "adalora",
        "two_adapters",
        "dpo",
    ),
)
def test_so_it_is_with_peft_and_trl(fine_tuning_server, folder, name):
    if (name, FRAMEWORKS) == ("grpo", "frameworks-oldest"):
        pytest.skip("TRL 0.12 has no GRPO")
    with attempts(fine_tuning_server, folder, SCRIPT) as train:
        assert_resumes_exactly(train, folder, [name], ["step 2", "step 5"], 1)


def test_no_sample_that_is_skipped_is_loaded(train):
    first = train("counted_rows", world=1, events={"step 6": "pause"}).drain_at("step 6")
    second = train("counted_rows", world=1).ends(0)
    trained = set(first.lines("loaded")[:12])
    assert len(trained) == 12
    assert trained.isdisjoint(second.lines("loaded"))


def test_a_subclass_with_a_loop_of_its_own_is_said_to_be_unprotected(train):
    run = train("own_loop", world=1).ends(0)
    assert run.steps == list(range(1, 21))
    assert [("has a training loop of its own" in text, safe) for text, safe in run.risks.items()] == [
        (True, False)
    ]


CHECKSUMS = """
import torch
from hyperpod_graceful_patch.rank.checkpoints.state import tensors

tensors._PIECE = 1000
for dtype in (torch.float32, torch.bfloat16, torch.int8):
    values = torch.arange(2500).remainder(100).to(dtype)
    one, swapped, shifted = values.clone(), values.clone(), values.roll(1001)
    one[2499] += 1
    swapped[[3, 4]] = values[[4, 3]]
    found = [tensors.checksum_on_device(each) for each in (values, values.clone(), one, swapped, shifted)]
    print("distinct", len(set(found)), found[0] == found[1], flush=True)
"""


def test_the_checksum_that_a_gpu_would_work_out_shows_any_change(server, folder):
    (folder / "script.py").write_text(CHECKSUMS)
    with attempts(server, folder, folder / "script.py") as start:
        assert start(world=1).ends(0).lines("distinct") == ["distinct 4 True"] * 3
