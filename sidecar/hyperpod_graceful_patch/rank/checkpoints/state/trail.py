"""With `checkpoint-on-failure`: what a reader remembers of its last few batches, for the survivors' save."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

from . import tensors

_MOST_LEAVES = 64


class Trail:
    """Batches are numbered from 0 in each pass."""

    def __init__(self, ahead: int) -> None:
        self._draws: collections.deque[tuple[int, Any]] = collections.deque(maxlen=ahead + 1)
        self._batches: collections.deque[tuple[int, list[Any], list[int]]] = collections.deque(maxlen=ahead)
        self._wanted: int | None = None
        self._kept: tuple[list[Any], list[int]] | None = None
        self._read_draws: Callable[[], Any] | None = None

    def begin_pass(self, read_draws: Callable[[], Any] | None) -> None:
        """`read_draws` is given if this process makes batches ahead, and so draws random numbers for them."""
        self._draws.clear()
        self._batches.clear()
        self._wanted, self._kept, self._read_draws = None, None, read_draws

    def fetched(self, number: int, batch: Any) -> None:
        found = leaves(batch)  # The training step may take entries out of the batch itself.
        self._batches.append((number, found, versions := _versions(found)))
        if number == self._wanted:
            self._kept = found, versions

    def before_fetch(self, number: int) -> None:
        if self._read_draws:
            self._draws.append((number, self._read_draws()))

    def draws_before(self, number: int) -> Any:
        return next((each for at, each in self._draws if at == number), None)

    def keep(self, number: int) -> None:
        """That batch is the next to be trained on. It may be yet to come."""
        if number != self._wanted:
            self._wanted, self._kept = number, next((x[1:] for x in self._batches if x[0] == number), None)

    def awaits(self, number: int) -> bool:
        return number == self._wanted

    def digest_of_kept(self) -> tuple[int, str] | None:
        if self._wanted is None or self._kept is None or _versions(self._kept[0]) != self._kept[1]:
            return None
        return self._wanted, tensors.digest(self._kept[0])


def leaves(batch: Any) -> list[Any]:
    return [each for _, each in itertools.islice(tensors.leaves(batch), _MOST_LEAVES)]


def _versions(found: list[Any]) -> list[int]:
    return [
        each._version
        for each in found
        if isinstance(each, tensors.torch().Tensor) and not each.is_inference()
    ]
