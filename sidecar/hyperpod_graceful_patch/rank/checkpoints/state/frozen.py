"""Tells the tensors that training has changed from those that the next start makes again by itself."""

import functools
from collections.abc import Collection

from ..fingerprint import Measure
from . import norms, tensors
from .plain import SMALL
from .weights import Weight


class Frozen:
    def __init__(self) -> None:
        self._first: dict[str, tuple[int, int]] = {}  # sizes and checksums
        self._measures: dict[str, Measure] = {}

    def add(self, weights: dict[str, Weight]) -> None:
        """Notes weights that are still as every start makes them. What is never added counts as changed."""
        for name, each in weights.items():
            if name not in self._first and not is_small_buffer(each):
                self._first[name] = _signature(each)

    def forget(self, names: Collection[str]) -> None:
        self._first = {name: each for name, each in self._first.items() if name not in names}

    def unchanged(self, weights: dict[str, Weight]) -> set[str]:
        first = self._first.items()
        self._first = {
            name: was for name, was in first if name in weights and _signature(weights[name]) == was
        }
        return set(self._first)

    def measures(self, weights: dict[str, Weight]) -> dict[str, Measure]:
        """Of the parameters among them. Each is measured once, since they do not change."""
        names = [name for name in self._first if name in weights and weights[name].is_parameter]
        self._measures |= norms.measure({n: weights[n].values for n in names if n not in self._measures})
        return {name: self._measures[name] for name in names if name in self._measures}


def is_small_buffer(weight: Weight) -> bool:
    """These are always stored, which costs less than finding out whether they must be."""
    return not weight.is_parameter and weight.values.numel() <= SMALL


def copies_of_first_weights(saved: dict[str, Measure], weights: dict[str, Weight]) -> dict[str, object]:
    """Values for the frozen copies that the script's start-up makes of its model, such as a teacher.

    The framework is about to load the trained weights, so this start would copy those.
    """
    wanted = {name: each for name, each in saved.items() if name not in weights}
    sizes = {each.count for each in wanted.values()}
    alike = {name: each.values for name, each in weights.items() if each.values.numel() in sizes}
    measures, clone = norms.measure(alike), functools.cache(lambda name: alike[name].to("cpu", copy=True))
    found: dict[str, object] = {}
    for name, want in wanted.items():
        for source, has in measures.items():
            is_alike = (has.count, has.ordered) == (want.count, want.ordered)
            if is_alike and (want.sampled or has.squares == want.squares):
                found[name] = clone(source)
                break
    return found


def _signature(weight: Weight) -> tuple[int, int]:
    return weight.values.numel(), tensors.checksum(weight.values)
