"""Measures tensors for a fingerprint. Every value is read, once."""

import contextlib
import os
import threading
from typing import Any

from ..fingerprint import Measure
from . import tensors
from .tensors import torch

_ROW = 4096  # Sums in 32 bits stay accurate over a row, and the rows are added in 64.
_ROWS_AT_ONCE = 4096  # A cast of 16-bit values copies them, so it is done in pieces.
_HEAD = 1024
_MOST_THREADS, _VALUES_FOR_A_THREAD = 4, 2**24


def measure(found: dict[str, Any]) -> dict[str, Measure]:
    parts = {name: tensors.local(each) for name, each in found.items() if tensors.is_readable(each)}
    parts = {name: part.reshape(-1) for name, part in parts.items() if part.is_floating_point()}
    done = _in_threads({name: part for name, part in parts.items() if part.is_cpu})
    numbers = iter(tensors.numbers(x for name in parts for x in done.get(name) or _numbers(parts[name])))
    return {
        name: Measure(part.numel(), str(part.dtype), next(numbers), next(numbers), next(numbers) == 1)
        for name, part in parts.items()
    }


def _in_threads(parts: dict[str, Any]) -> dict[str, tuple[Any, Any, Any]]:
    """Launchers hold torch to one thread, which reads memory slowly. The caller does what is left out."""
    done, waiting = {}, list(parts)

    def work() -> None:
        with contextlib.suppress(Exception):
            while waiting:
                name = waiting.pop()
                done[name] = _numbers(parts[name])

    worthwhile = sum(each.numel() for each in parts.values()) // _VALUES_FOR_A_THREAD
    count = min(_MOST_THREADS, worthwhile, (os.cpu_count() or 1) // torch().get_num_threads())
    threads = [threading.Thread(target=work, daemon=True) for _ in range(count if count > 1 else 0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return done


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
