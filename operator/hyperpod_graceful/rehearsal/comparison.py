"""Decides whether a resumed run is the undisturbed one, from the steps that both recorded.

Samples and learning rates must be equal. Norms may differ a little, since a GPU adds in no fixed order.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from hyperpod_graceful.rehearsal.trace import Run, Saved, Step

# What rounding can do to a norm in one step. The optimizer's state follows the gradients more closely.
TOLERANCE = {"weights": 0.0005, "optimizer": 0.003}
# Training magnifies a rounding error step by step, whereas a fault appears at once. So a deviation may be
# this many times the largest one of the earlier steps.
GROWTH = 100
_WHOLLY = 1.0  # the deviation of a norm that one run lacks, or has as NaN; no rounding explains it

Part = Literal["steps", "samples", "learningRates", "weights", "optimizer", "state"]


@dataclass(frozen=True)
class Difference:
    step: int
    rank: int
    part: Part
    text: str


@dataclass(frozen=True)
class Comparison:
    steps: int  # how many were compared, on each rank
    ranks: int
    differences: tuple[Difference, ...]  # of the first step that differs, one for each part
    largest_deviation: float  # of any norm, as a share of it
    samples_compared: bool
    same_bytes: bool  # by checksums of every tensor that was compared

    @property
    def bit_identical(self) -> bool:
        return not self.differences and self.largest_deviation == 0 and self.same_bytes


def compare(undisturbed: Run, resumed: Run) -> Comparison:
    """If a later save of the script's own was resumed, the steps that both runs recorded after it count."""
    after = resumed.starts_from or 0
    later = after > (undisturbed.starts_from or 0)
    ranks = []
    for rank in sorted({*undisturbed.steps, *resumed.steps}):
        expected = [step for step in undisturbed.steps.get(rank, []) if step.number > after]
        actual = resumed.steps.get(rank, [])
        ends = (None, None) if later else (undisturbed.saved.get(rank), resumed.saved.get(rank))
        ranks.append(_compare_rank(rank, expected, actual[: len(expected)] if later else actual, *ends))
    return Comparison(
        steps=max((each.steps for each in ranks), default=0),
        ranks=len(ranks),
        differences=_earliest([difference for each in ranks for difference in each.differences]),
        largest_deviation=max((each.largest_deviation for each in ranks), default=0.0),
        samples_compared=all(each.samples_compared for each in ranks),
        same_bytes=all(each.same_bytes for each in ranks),
    )


def _compare_rank(
    rank: int, expected: list[Step], actual: list[Step], wanted: Saved | None, saved: Saved | None
) -> Comparison:
    found: list[Difference] = []
    largest = dict.fromkeys(TOLERANCE, 0.0)
    for want, got in itertools.zip_longest(expected, actual):
        if want is None or got is None or want.number != got.number:
            found = [_other_step(rank, want, got)]
            break
        found = [Difference(want.number, rank, part, text) for part, text in _other_inputs(want, got)]
        for part, deviations in _norm_deviations(want, got):
            allowed = TOLERANCE[part] + GROWTH * largest[part]
            if text := _other_norms(part, deviations, allowed, getattr(want, part), getattr(got, part)):
                found.append(Difference(want.number, rank, part, text))
            largest[part] = max([largest[part], *deviations.values()])
        if found:
            break
    checksums = [(want.checksum, got.checksum) for want, got in zip(expected, actual, strict=False)]
    if wanted and saved and expected and not found:
        # If no step differs by a bit, then no rounding explains a difference in the rest.
        is_exact = all(first == second for first, second in checksums)
        allowed = 0.0 if is_exact else TOLERANCE["optimizer"] + GROWTH * max(largest.values())
        deviations = _deviations(wanted.values, saved.values, {name: name for name in wanted.values})
        text = _other_norms("state", deviations, allowed, wanted.values, saved.values)
        if text or (is_exact and wanted.checksum != saved.checksum):
            found = [Difference(expected[-1].number, rank, "state", text or "a tensor of the state differs")]
        checksums.append((wanted.checksum, saved.checksum))
    samples_compared = all(step.samples for step in (*expected, *actual))
    same_bytes = all(first and first == second for first, second in checksums)
    return Comparison(len(expected), 1, tuple(found), max(largest.values()), samples_compared, same_bytes)


def _earliest(found: list[Difference]) -> tuple[Difference, ...]:
    step = min((each.step for each in found), default=None)
    by_part: dict[Part, Difference] = {}
    for each in found:
        if each.step == step:
            by_part.setdefault(each.part, each)
    return tuple(by_part.values())


def _other_step(rank: int, want: Step | None, got: Step | None) -> Difference:
    if want and got:
        text = f"the resumed run took step {got.number} where the undisturbed run took step {want.number}"
        return Difference(min(want.number, got.number), rank, "steps", text)
    if want:
        return Difference(want.number, rank, "steps", "the resumed run ended before this step")
    assert got
    return Difference(got.number, rank, "steps", "the undisturbed run ended before this step")


def _other_inputs(want: Step, got: Step) -> Iterator[tuple[Part, str]]:
    if want.samples and got.samples and want.samples != got.samples:
        yield "samples", "the resumed run took other samples"
    if want.learning_rates != got.learning_rates:
        yield "learningRates", f"the learning rates are {got.learning_rates}, not {want.learning_rates}"


def _other_norms(
    part: Part, deviations: dict[str, float], allowed: float, want: dict[str, float], got: dict[str, float]
) -> str | None:
    beyond = [name for name, deviation in deviations.items() if deviation > allowed or deviation == _WHOLLY]
    if not beyond:
        return None
    name = max(beyond, key=deviations.__getitem__)
    expected, actual = want.get(name), got.get(name)
    if expected is None or actual is None:
        worst = f"only the {'resumed' if expected is None else 'undisturbed'} run has {name}"
    else:
        worst = f"the norm of {name} is {actual:.6g}, not {expected:.6g}"
    return f"{len(beyond)} of {len(deviations)} tensors of the {part} differ; {worst}"


def _norm_deviations(want: Step, got: Step) -> Iterator[tuple[Part, dict[str, float]]]:
    yield "weights", _deviations(want.weights, got.weights, dict.fromkeys(want.weights, ""))
    states = {name: name.rpartition(".")[2] for name in want.optimizer}
    yield "optimizer", _deviations(want.optimizer, got.optimizer, states)


def _deviations(want: dict[str, float], got: dict[str, float], kinds: dict[str, str]) -> dict[str, float]:
    """Each norm's deviation, as a share of that norm or of the mean norm of its kind, whichever is greater.

    The mean discounts a tensor that holds only rounding errors, such as the bias of attention's keys.
    """
    finite = defaultdict(list)
    for name, norm in want.items():
        finite[kinds[name]].append(norm if math.isfinite(norm) else 0.0)
    means = {kind: sum(norms) / len(norms) for kind, norms in finite.items()}

    def deviation(name: str) -> float:
        one, other = want.get(name), got.get(name)
        if repr(one) == repr(other):
            return 0.0
        if one is None or other is None or not math.isfinite(one - other):
            return _WHOLLY
        return abs(one - other) / max(abs(one), abs(other), means[kinds[name]])

    return {name: deviation(name) for name in {**want, **got}}
