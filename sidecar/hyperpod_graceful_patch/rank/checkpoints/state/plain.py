"""Turns plain data into what `torch.load(weights_only=True)` can read, and back.

Plain data is numbers, text, tensors, arrays and generators, in lists, tuples, sets and dicts.
Anything but a number or text is stored as a tuple that starts with the name of its kind.
"""

import collections
import contextlib
import ctypes
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

from . import generators, tensors
from .tensors import torch

_SCALARS = {type(None), bool, int, float, str}
_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)
}
_DICTS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
# What an item costs, in units of one small object.
_TENSOR_COST = 20
_SCALARS_PER_UNIT = 500
_LARGEST_COPIED = 65536


class NotPlain(Exception):
    pass


class Encoder:
    def __init__(self, budget: float = float("inf"), by_size: bool = False) -> None:
        """The budget keeps a dataset from being walked. With `by_size`, a tensor's values count too."""
        self._budget, self._by_size = budget, by_size

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            # torch cannot read an integer of more than 64 bits in all of its versions.
            return ("int", str(value)) if kind is int and value.bit_length() > 62 else value
        self._spend(1)
        if isinstance(value, torch().Tensor):
            if kind is not torch().Tensor or not tensors.is_readable(value):
                raise NotPlain
            self._spend(_TENSOR_COST + self._by_size * value.numel() // _SCALARS_PER_UNIT)
            return self._tensor(value.detach())
        if _SEQUENCES.get(kind.__name__) is kind or kind is torch().Size:
            name = "tuple" if kind is torch().Size else kind.__name__
            return (name, self._items(value), getattr(value, "maxlen", None))
        if isinstance(value, dict | collections.UserDict):
            name = kind.__name__ if _DICTS.get(kind.__name__) is kind else "mapping"
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return (name, self._items(value.keys()), self._items(value.values()), factory)
        if generator := generators.kind_of(value):
            return ("generator", generator, type(self)().encode(generators.get(value, generator)))
        return self._other(value)

    def _tensor(self, value: Any) -> Any:
        # A large tensor is not copied, so that there is never a second copy of the weights in memory.
        return ("tensor", value.clone() if value.numel() <= _LARGEST_COPIED else value, not value.is_cpu)

    def _items(self, items: Any) -> list[Any]:
        self._spend(len(items) // _SCALARS_PER_UNIT)
        kinds = set(map(type, items))
        if kinds <= _SCALARS - {int} or (kinds == {int} and max(map(abs, items)).bit_length() <= 62):
            return list(items)
        self._spend(len(items))
        return [self.encode(item) for item in items]

    def _other(self, value: Any) -> Any:
        if isinstance(value, pathlib.Path):
            return ("path", os.fspath(value))
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
            self._spend(_TENSOR_COST + self._by_size * value.size // _SCALARS_PER_UNIT)
            raw = torch().from_numpy(numpy.array(value, order="C").reshape(-1).view("uint8"))
            shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
            return ("array", self._tensor(raw), value.dtype.str, shape)
        raise NotPlain

    def _spend(self, cost: float) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise NotPlain


class Signer(Encoder):
    """Gives a value that is equal for equal data, and keeps no tensor."""

    def _tensor(self, value: Any) -> Any:
        if value.is_cpu and value.is_contiguous() and value.numel() <= _LARGEST_COPIED:
            return hash(ctypes.string_at(value.data_ptr(), value.numel() * value.element_size()))
        return (value.numel(), tensors.probe(value).item())


def encode(value: Any) -> Any:
    return Encoder().encode(value)


def decode(stored: Any, like: Any = None) -> Any:
    """`like` is the present value. A container or generator is refilled, since others may refer to it."""
    if not isinstance(stored, tuple):
        return stored
    kind, *parts = stored
    if kind in _SEQUENCES:
        return _sequence(_SEQUENCES[kind], [decode(item) for item in parts[0]], parts[1], like)
    if kind in _DICTS or kind == "mapping":
        return _mapping(kind, parts[0], parts[1], parts[2], like)
    if kind == "tensor":
        return parts[0].to(_device(like, parts[1]), copy=True)
    if kind == "generator":
        return generators.put(like, parts[0], decode(parts[1]))
    if kind == "array":
        values = parts[0][1].numpy().copy().view(parts[1])
        return values[0] if parts[2] is None else values.reshape(parts[2])
    return pathlib.Path(parts[0]) if kind == "path" else int(parts[0])


def is_generator(stored: Any) -> bool:
    return isinstance(stored, tuple) and stored[0] == "generator"


def _device(like: Any, was_on_accelerator: bool) -> Any:
    if not was_on_accelerator:
        return "cpu"
    if isinstance(like, torch().Tensor) and not like.is_cpu:
        return like.device
    return torch().cuda.current_device() if torch().cuda.is_available() else "cpu"


def _sequence(kind: Any, items: list[Any], maxlen: int | None, like: Any) -> Any:
    if type(like) is not kind or kind in (tuple, frozenset):
        return kind(items, maxlen) if kind is collections.deque else kind(items)
    like.clear()
    (like.update if kind is set else like.extend)(items)
    return like


def _mapping(kind: str, keys: list[Any], values: list[Any], factory: str | None, like: Any) -> Any:
    if type(like) is not _DICTS.get(kind) and not (kind == "mapping" and isinstance(like, Mapping)):
        if kind == "mapping" or (kind == "defaultdict" and factory not in _FACTORIES):
            raise NotPlain  # Only the script's own code can make one.
        like = collections.defaultdict(_FACTORIES[factory or ""]) if factory else _DICTS[kind]()
    items = {}
    for key, value in zip(map(decode, keys), values, strict=True):
        present = None
        with contextlib.suppress(KeyError):
            present = like[key]  # A defaultdict makes an empty value of the right kind here.
        items[key] = decode(value, present)
    like.clear()
    for key, value in items.items():
        like[key] = value
    return like
