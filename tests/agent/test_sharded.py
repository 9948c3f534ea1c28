"""FSDP and ZeRO on two ranks, on the paths that they take on GPUs."""

import pytest

from hyperpod_graceful_patch.protocol import rank_link, records
from tests.support.ranks import ALL_AGREE, SCRIPTS, assert_resumes_exactly, attempts

FRAMEWORKS = ("transformers", "lightning")
# ZeRO's state is always sharded. Only under Transformers can stage 3 also gather the full weights.
FORMS = [*((kind, state) for kind in ("fsdp1", "fsdp2") for state in ("full", "sharded"))]
FORMS += [("zero1", "sharded"), ("zero2", "sharded"), ("zero3", "sharded"), ("zero3", "full")]
MATRIX = [
    (framework, *form, model)
    for framework in FRAMEWORKS
    for form in FORMS
    for model in ("whole", "lora", "reference")
    if (framework, form) != ("lightning", ("zero3", "full"))
]
EVERYDAY = {
    ("transformers", "ddp", "full", "lora"),
    ("transformers", "ddp", "full", "reference"),
    ("transformers", "fsdp1", "sharded", "reference"),
    ("transformers", "fsdp2", "sharded", "lora"),
    ("transformers", "zero3", "sharded", "whole"),
    ("lightning", "fsdp1", "full", "whole"),
    ("lightning", "zero3", "sharded", "lora"),
}
PERIODIC = {"transformers": {"save_strategy": "steps", "save_steps": 4}, "lightning": {"every": 4}}
MOMENTS = {"transformers": ("step 2", ("die", "step 5")), "lightning": ("batch 0.2", ("die", "batch 1.4"))}
TIMED = rank_link.SaveRequest(f"{rank_link.TIMED}1", stop=False)


def cases(found, *everyday):
    return [
        pytest.param(each, id="-".join(each), marks=() if each in everyday else pytest.mark.long)
        for each in found
    ]


def whole_models(*everyday):
    return cases([each for each in MATRIX if each[3] == "whole"], *((*each, "whole") for each in everyday))


@pytest.fixture
def train(fine_tuning_server, folder):
    with attempts(fine_tuning_server, folder, SCRIPTS / "sharded.py") as start:
        yield start


@pytest.mark.parametrize("words", cases(sorted({*MATRIX, *EVERYDAY}), *EVERYDAY))
def test_a_drain_and_a_lost_node_change_no_bit(train, folder, words):
    runs = assert_resumes_exactly(train, folder, [*words, PERIODIC[words[0]]], MOMENTS[words[0]], 2)
    assert [(run.verdicts, run.restarts) for run in runs[1:]] == [({"checked"}, 0)] * 2


@pytest.mark.parametrize("words", whole_models(("transformers", "fsdp2", "full")))
def test_a_drain_in_an_evaluation_saves_there_even_if_one_rank_has_changed_a_buffer(train, folder, words):
    options = {"eval_strategy": "steps", "eval_steps": 3} if words[0] == "transformers" else {}
    runs = assert_resumes_exactly(
        train, folder, [*words, {**options, "rope": "dynamic"}], ["evaluating 3"], 2
    )
    assert runs[0].saved == [(3, "drain")]


@pytest.mark.parametrize(
    "words", cases([each for each in MATRIX if "fsdp" in each[1]], ("transformers", "fsdp1", "full", "whole"))
)
def test_a_resize_raises_no_alarm(train, words):
    moment = MOMENTS[words[0]][0]
    train(*words, events={moment: "pause"}).drain_at(moment)
    resized = train(*words, world=3).ends(0)
    assert resized.verdicts == {f"unchecked: another number of ranks takes another next step; {ALL_AGREE}"}
    assert (resized.incidents, resized.restarts) == ([], 0)


@pytest.mark.parametrize(("rank", "room"), [(0, 1000), (1, 1000), (0, 12000)])
@pytest.mark.parametrize(
    "words", whole_models(("transformers", "zero3", "sharded"), ("transformers", "fsdp1", "full"))
)
def test_a_timed_save_that_meets_a_full_disk_on_one_rank_costs_nothing(train, folder, words, rank, room):
    moment = MOMENTS[words[0]][0]
    run = train(*words, events={moment: "pause"}, env={f"LARGEST_FILE_{rank}": str(room)})
    run.paused(moment).request(TIMED).go(moment).ends(0)
    assert [kind for kind, _ in run.incidents] == [records.TIMED_SAVE_FAILED]
    assert (run.saved, [path for path in folder.glob("out/**/*") if path.is_file()]) == ([], [])
    assert run.lines("weights") == train(*words, agent=False).ends(0).lines("weights")


@pytest.mark.parametrize("sharding", ["zero2", pytest.param("zero3", marks=pytest.mark.long)])
def test_zero_under_lightning_saves_only_where_its_own_accumulation_ends(train, folder, sharding):
    words = ["lightning", sharding, "sharded", "whole", {"rows": 10, "max_epochs": 3}]
    assert_resumes_exactly(train, folder, words, ["batch 0.4", "batch 1.3"], 2)


@pytest.mark.parametrize(
    "words", cases([("transformers", kind, "sharded", "reference") for kind in ("fsdp1", "zero2", "zero3")])
)
def test_no_rank_keeps_more_of_a_reference_model_than_has_changed_on_it(train, folder, words):
    train(*words, events={"step 3": "pause"}).drain_at("step 3")
    states = [
        (folder / f"out/checkpoint-3/hyperpod-graceful.rank-{rank}.state").read_bytes() for rank in (0, 1)
    ]
    # A name stands once for the fingerprint, and its tensor has a file of its own in the archive.
    first, second = (state.count(b"/data/") // 2 for state in states)
    assert {"fsdp1": first == second < 20, "zero2": second < 20 < first, "zero3": first == second > 20}[
        words[1]
    ], (first, second)
