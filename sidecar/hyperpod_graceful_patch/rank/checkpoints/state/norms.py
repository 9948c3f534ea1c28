"""Measures tensors for a fingerprint. Every value is read, once."""

import threading
from typing import Any

from .... import log
from ..fingerprint import Measure
from . import tensors
from .tensors import torch

_ROW = 4096  # Sums in 32 bits stay accurate over a row, and the rows are added in 64.
_ROWS_AT_ONCE = 4096  # A cast of 16-bit values copies them, so it is done in pieces.
_HEAD = 1024


def measure(found: dict[str, Any]) -> dict[str, Measure]:
    parts = {name: tensors.local(each) for name, each in found.items() if tensors.is_readable(each)}
    parts = {name: part.reshape(-1) for name, part in parts.items() if part.is_floating_point()}
    numbers = iter(tensors.numbers(each for part in parts.values() for each in _numbers(part)))
    return {
        name: Measure(part.numel(), str(part.dtype), next(numbers), next(numbers), next(numbers) == 1)
        for name, part in parts.items()
    }


class InBackground:
    """Measures those tensors that are in a CPU's memory, which is slow to read, beside the caller's work."""

    def __init__(self, found: dict[str, Any]) -> None:
        on_cpu = [each for each in found.items() if each[1].is_cpu]
        self._waiting = iter(on_cpu)
        self._done: dict[str, tuple[Any, int, dict[str, Measure]]] = {}  # with the tensor and its version
        self._thread = threading.Thread(target=self._work)
        if on_cpu:
            self._thread.start()

    def result(self, found: dict[str, Any]) -> dict[str, Measure]:
        """As `measure(found)`. A tensor that has been changed or replaced meanwhile is measured again."""
        self._work()
        if self._thread.is_alive():
            self._thread.join()
        measures: dict[str, Measure] = {}
        for name, (tensor, version, measured) in self._done.items():
            if name in found and found[name] is tensor and tensor._version == version:
                measures |= measured
        measures |= measure({name: each for name, each in found.items() if name not in measures})
        return {name: measures[name] for name in found if name in measures}

    def _work(self) -> None:
        with log.suppress(Exception):  # `result` measures that tensor again, and raises the error.
            for name, tensor in self._waiting:  # Two threads share this iterator, and each takes the next.
                self._done[name] = (tensor, tensor._version, measure({name: tensor}))


def _numbers(values: Any) -> tuple[Any, Any, Any]:
    whole = values.numel() // _ROW * _ROW
    squares = values[whole:].double().square().sum()
    for piece in values[:whole].view(-1, _ROW).split(_ROWS_AT_ONCE) if whole else ():
        squares += torch().linalg.vector_norm(piece.float(), dim=1).double().square().sum()
    # A norm is blind to order and sign, so the first values are also summed, each with its own weight.
    head = values[:_HEAD].double()
    ordered = head.dot(torch().linspace(1, 2, len(head), dtype=head.dtype, device=head.device))
    is_short = ((head.bfloat16() == head).all() | (head.half() == head).all()) & head.any()
    return squares, ordered / (head.abs().sum() * 2 + 1e-300), is_short.double()
