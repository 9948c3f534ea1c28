import math
from dataclasses import replace

import pytest

from hyperpod_graceful.rehearsal.comparison import compare
from hyperpod_graceful.rehearsal.trace import Run, Saved, Step

WEIGHTS = {"attention.weight": 4.0, "key.bias": 1e-9, "head.weight": 2.0}
OPTIMIZER = {"head.weight.exp_avg": 0.01, "head.weight.exp_avg_sq": 1e-6, "head.weight.step": 1000.0}


def run(numbers=range(6, 11), starts_from=5, ranks=2):
    steps = [
        Step(number, f"rows of {number}", [0.1, 0.01], WEIGHTS, OPTIMIZER, "bytes") for number in numbers
    ]
    return Run({rank: list(steps) for rank in range(ranks)}, starts_from, True)


def changed(number, rank=1, base=None, **fields):
    result = base or run()
    result.steps[rank] = [
        replace(step, **fields) if step.number >= number else step for step in result.steps[rank]
    ]
    return result


def drifting(part, name, deviations):
    result = run(range(6, 6 + len(deviations)), ranks=1)
    for number, deviation in enumerate(deviations, 6):
        norms = {"weights": WEIGHTS, "optimizer": OPTIMIZER}[part]
        changed(number, 0, result, **{part: {**norms, name: norms[name] * (1 - deviation)}})
    return compare(run(range(6, 6 + len(deviations)), ranks=1), result)


def found(comparison):
    return [(each.step, each.rank, each.part) for each in comparison.differences]


def test_equal_runs_are_bit_identical():
    comparison = compare(run(), run())
    assert (comparison.steps, comparison.ranks, comparison.bit_identical) == (5, 2, True)


def test_equal_norms_of_other_bytes_are_not_called_identical():
    comparison = compare(run(), changed(8, checksum="other bytes"))
    assert (found(comparison), comparison.bit_identical) == ([], False)


@pytest.mark.parametrize(
    ("saved", "checksum", "text"),
    [
        (Saved({"average.weight": 2.0, "count": 3}, "same"), "bytes", None),
        (Saved({"average.weight": 2.0001, "count": 3}, "other"), "bytes", "average.weight is 2.0001, not 2"),
        (Saved({"average.weight": 2.0, "count": 3}, "other"), "bytes", "a tensor of the state differs"),
        (Saved({"average.weight": 2.0}, "same"), "bytes", "only the undisturbed run has count"),
        (Saved({"average.weight": 2.0001, "count": 3}, "other"), "rounded otherwise", None),
        (Saved({"average.weight": 2.1, "count": 3}, "other"), "rounded otherwise", "average.weight is 2.1"),
    ],
)
def test_what_the_runs_would_save_may_differ_only_as_far_as_their_steps_do(saved, checksum, text):
    undisturbed = replace(run(), saved={1: Saved({"average.weight": 2.0, "count": 3}, "same")})
    comparison = compare(undisturbed, replace(changed(8, checksum=checksum), saved={1: saved}))
    assert found(comparison) == [(10, 1, "state")] * bool(text)
    assert all(text in each.text for each in comparison.differences)


@pytest.mark.parametrize(
    ("fields", "part", "text"),
    [
        ({"samples": "other rows"}, "samples", "other samples"),
        ({"learning_rates": [0.1, 0.010000001]}, "learningRates", "[0.1, 0.010000001], not [0.1, 0.01]"),
        ({"learning_rates": [0.1]}, "learningRates", "[0.1], not [0.1, 0.01]"),
        ({"weights": {**WEIGHTS, "head.weight": 2.01}}, "weights", "head.weight is 2.01, not 2"),
        ({"weights": {**WEIGHTS, "head.weight": math.nan}}, "weights", "head.weight is nan, not 2"),
        ({"weights": {**WEIGHTS, "head.weight": math.inf}}, "weights", "head.weight is inf, not 2"),
        ({"weights": {**WEIGHTS, "frozen": 1.0}}, "weights", "only the resumed run has frozen"),
        ({"optimizer": {}}, "optimizer", "3 of 3 tensors of the optimizer differ; only the undisturbed run"),
        # A count of steps or a first moment, which is far larger, must not hide the second moment.
        (
            {"optimizer": {**OPTIMIZER, "head.weight.exp_avg_sq": 1.1e-6}},
            "optimizer",
            "exp_avg_sq is 1.1e-06",
        ),
    ],
)
def test_a_difference_on_one_rank_is_named_with_its_first_step(fields, part, text):
    comparison = compare(run(), changed(8, **fields))
    assert found(comparison) == [(8, 1, part)]
    assert text in comparison.differences[0].text
    assert not comparison.bit_identical


def test_only_the_earliest_step_of_any_rank_is_reported_with_all_its_parts():
    resumed = changed(7, 1, changed(9, 0, learning_rates=[0.5]), samples="other", weights={})
    assert found(compare(run(), resumed)) == [(7, 1, "samples"), (7, 1, "weights")]


@pytest.mark.parametrize(
    ("numbers", "step", "text"),
    [
        ([], 6, "the resumed run ended before"),
        ([6, 7], 8, "the resumed run ended before"),
        (range(6, 12), 11, "the undisturbed run ended before"),
        ([7, 8, 9, 10], 6, "took step 7 where the undisturbed run took step 6"),
    ],
)
def test_a_run_that_takes_other_steps_differs(numbers, step, text):
    (difference,) = compare(run(), run(numbers)).differences
    assert (difference.step, difference.part) == (step, "steps")
    assert text in difference.text


def test_a_rank_that_recorded_nothing_differs():
    assert found(compare(run(), run(ranks=1))) == [(6, 1, "steps")]


# Each series was measured on a small Llama in bf16, with the last bit of some gradients changed at random.
@pytest.mark.parametrize(
    ("part", "name", "deviations"),
    [
        ("weights", "attention.weight", [8e-5, 4e-4, 6e-4, 1e-3, 1e-3, 2e-3, 2e-3, 4e-3, 5e-3, 8e-3]),
        ("optimizer", "head.weight.exp_avg", [3e-4, 6e-4, 1e-3, 2e-3, 1e-3, 1e-3, 1e-3, 1e-3, 2e-3, 1e-3]),
        ("optimizer", "head.weight.exp_avg", [2e-5, 4e-4, 1e-3, 4e-3, 4e-3, 0.2, 0.2, 0.2, 0.2, 0.3]),
    ],
)
def test_rounding_that_training_magnifies_passes_but_is_not_called_identical(part, name, deviations):
    comparison = drifting(part, name, deviations)
    assert (found(comparison), comparison.bit_identical) == ([], False)
    assert comparison.largest_deviation == pytest.approx(max(deviations))


@pytest.mark.parametrize(
    ("deviations", "step"),
    [([5e-3], 6), ([0, 0, 0, 5e-3], 9), ([1e-8, 4e-8, 5e-8, 5e-3], 9), ([3e-4, 6e-4, 1e-3, 0.2], 9)],
)
def test_a_jump_is_a_fault_also_amid_rounding(deviations, step):
    assert found(drifting("optimizer", "head.weight.exp_avg", deviations)) == [(step, 0, "optimizer")]


def test_no_amount_of_rounding_excuses_a_norm_that_is_not_a_number():
    comparison = drifting("optimizer", "head.weight.exp_avg", [1e-3, 0.05, math.nan])
    assert found(comparison) == [(8, 0, "optimizer")]


def test_a_tensor_that_holds_only_rounding_errors_raises_no_alarm():
    assert found(drifting("weights", "key.bias", [0.5])) == []


def test_samples_that_the_ranks_could_not_see_are_not_claimed_as_compared():
    comparison = compare(run(), changed(6, samples=None))
    assert (found(comparison), comparison.samples_compared) == ([], False)


def test_after_a_later_save_of_the_scripts_the_shared_steps_count():
    later = run(range(9, 14), starts_from=8)
    assert (compare(run(), later).steps, compare(run(), later).bit_identical) == (2, True)
    assert found(compare(run(), changed(10, base=later, samples="other"))) == [(10, 1, "samples")]
