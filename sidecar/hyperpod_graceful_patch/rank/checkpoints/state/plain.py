"""Turns plain data into what `torch.load(weights_only=True)` can read, and back.

Plain data is numbers, text, tensors, arrays and generators, in lists, tuples, sets and dicts.
Anything but a number or text is stored as a tuple that starts with the name of its kind.
"""

import collections
import copy
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

from . import generators, tensors
from .mapped_files import MappedFiles
from .tensors import torch
from .weights import Weight

SMALL = 65536  # A tensor of more values is not copied, so that memory never holds the weights twice.
SCALARS = {type(None), bool, int, float, str}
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


class NotPlain(Exception):
    pass


class Shared:
    """The modules' tensors. What refers to one of them is stored as its name, and so stays shared."""

    def __init__(self, weights: dict[str, Weight]) -> None:
        self.weights = weights
        self.names = {_location(each.values): name for name, each in weights.items() if each.values.numel()}
        self.storages = {each.values.untyped_storage().data_ptr() for each in weights.values()} - {0}
        self.mapped_files = MappedFiles()
        self.seen: dict[int, tuple[Any, Any]] = {}  # what has been encoded or decoded, by its id

    def afresh(self) -> "Shared":
        other = copy.copy(self)
        other.seen = {}
        return other

    def holds(self, tensor: Any) -> bool:
        return tensor.untyped_storage().data_ptr() in self.storages


class Encoder:
    def __init__(self, budget: float = float("inf"), by_size: bool = False, shared: Shared | None = None):
        """The budget keeps a dataset from being walked. With `by_size`, a tensor's values count too."""
        self._budget, self._by_size, self._shared = budget, by_size, shared or Shared({})

    def encode(self, value: Any) -> Any:
        if type(value) in SCALARS:
            # torch cannot read an integer of more than 64 bits in all of its versions.
            return ("int", str(value)) if type(value) is int and value.bit_length() > 62 else value
        if id(value) not in self._shared.seen:
            self._spend(1)
            self._shared.seen[id(value)] = value, self._object(value)
        return self._shared.seen[id(value)][1]

    def encode_or(self, value: Any, otherwise: Any) -> Any:
        try:
            return self.encode(value)
        except (NotPlain, RecursionError):  # Most attributes are not plain, so this is no error to log.
            return otherwise

    def _object(self, value: Any) -> Any:
        kind, numpy = type(value), sys.modules.get("numpy")
        if isinstance(value, torch().Tensor):
            if kind not in (torch().Tensor, torch().nn.Parameter) or not tensors.is_readable(value):
                raise NotPlain
            if name := self._shared.names.get(_location(value)):
                return ("weight", name, kind is not torch().Tensor)
            if (
                kind is not torch().Tensor
                or self._shared.holds(value)
                or isinstance(value._base, torch().nn.Parameter)
            ):
                raise NotPlain  # A view of a weight follows it, which no copy would.
            self._admit(value.numel(), value.data_ptr() if value.is_cpu else 0)
            return self._tensor(value.detach())
        if _SEQUENCES.get(kind.__name__) is kind or kind is torch().Size:
            name = "tuple" if kind is torch().Size else kind.__name__
            return (name, self._items(value), getattr(value, "maxlen", None))
        if isinstance(value, dict | collections.UserDict):
            name = kind.__name__ if _DICTS.get(kind.__name__) is kind else "mapping"
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return (name, self._items(value.keys()), self._items(value.values()), factory)
        if generator := generators.kind_of(value):
            state = type(self)().encode(generators.get(value, generator))
            return ("generator", generator, state, str(getattr(value, "device", "cpu")))
        if isinstance(value, pathlib.Path):
            return ("path", os.fspath(value))
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf":
            self._admit(value.size, value.ctypes.data if value.ndim else 0)
            raw = numpy.require(value, requirements="CWE").reshape(-1).view("uint8")
            shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
            return ("array", self._tensor(torch().from_numpy(raw)), value.dtype.str, shape)
        raise NotPlain

    def _admit(self, count: int, address: int) -> None:
        self._spend(_TENSOR_COST + self._by_size * count // _SCALARS_PER_UNIT)
        if count > SMALL and address and self._shared.mapped_files.hold(address):
            raise NotPlain

    def _tensor(self, value: Any) -> Any:
        is_copied = value.numel() <= SMALL or self._by_size
        return ("tensor", value.clone() if is_copied else value, not value.is_cpu)

    def _items(self, items: Any) -> list[Any]:
        self._spend(len(items) // _SCALARS_PER_UNIT)
        kinds = set(map(type, items))
        if kinds <= SCALARS - {int} or (kinds == {int} and max(map(abs, items)).bit_length() <= 62):
            return list(items)
        self._spend(len(items))
        return [self.encode(item) for item in items]

    def _spend(self, cost: float) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise NotPlain


class Signer(Encoder):
    """Gives a value that is equal for equal data, and keeps no tensor."""

    def _tensor(self, value: Any) -> Any:
        return (tuple(value.shape), tensors.checksum(value))


def encode(value: Any) -> Any:
    return Encoder().encode(value)


def encode_if_plain(value: Any, budget: float = float("inf")) -> Any:
    return Encoder(budget).encode_or(value, None)


def decode(stored: Any, like: Any = None, shared: Shared | None = None) -> Any:
    """`like` is the present value. It is refilled in place, since others may refer to it."""
    if not isinstance(stored, tuple):
        return stored
    shared = shared or Shared({})
    if id(stored) not in shared.seen:
        # Two values that start as one object may have parted since.
        value = _decode(stored, None if id(like) in shared.seen else like, shared)
        shared.seen[id(stored)] = shared.seen[id(value)] = stored, value
    return shared.seen[id(stored)][1]


def is_kind(stored: Any, kind: str) -> bool:
    return isinstance(stored, tuple) and stored[0] == kind


def has_tensors(stored: Any) -> bool:
    return any(isinstance(each, torch().Tensor) for _, each in tensors.leaves(stored))


def _decode(stored: tuple[Any, ...], like: Any, shared: Shared) -> Any:
    kind, *parts = stored
    if kind in _SEQUENCES:
        present = list(like) if isinstance(like, list | tuple) and len(like) == len(parts[0]) else None
        items = [decode(item, present and present[at], shared) for at, item in enumerate(parts[0])]
        return _sequence(_SEQUENCES[kind], items, parts[1], like)
    if kind in _DICTS or kind == "mapping":
        return _mapping(stored, like, shared)
    if kind == "weight":
        if parts[0] not in shared.weights:
            raise NotPlain
        return shared.weights[parts[0]][0 if parts[1] else 1]
    if kind == "tensor":
        value, is_tensor = parts[0], type(like) is torch().Tensor and tensors.is_readable(like)
        fits = is_tensor and (like.shape, like.dtype) == (value.shape, value.dtype) and like.is_contiguous()
        if fits and not shared.holds(like):
            like.data.copy_(value)
            return like
        return value.to(_device(like, parts[1]), copy=True)
    if kind == "generator":
        return generators.put(like, parts[0], decode(parts[1]), *parts[2:])
    if kind == "array":
        values = parts[0][1].numpy().view(parts[1]).reshape(parts[2] or ())
        fits = type(like) is type(values) and (like.shape, like.dtype) == (values.shape, values.dtype)
        if fits and like.flags.writeable:
            like[...] = values
            return like
        return values[()] if parts[2] is None else values.copy()
    return pathlib.Path(parts[0]) if kind == "path" else int(parts[0])


def _location(tensor: Any) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _device(like: Any, was_on_accelerator: bool) -> Any:
    if was_on_accelerator and isinstance(like, torch().Tensor) and not like.is_cpu:
        return like.device
    return torch()._C._get_accelerator() if was_on_accelerator else "cpu"


def _sequence(kind: Any, items: list[Any], maxlen: int | None, like: Any) -> Any:
    if type(like) is not kind or kind in (tuple, frozenset):
        return kind(items, maxlen) if kind is collections.deque else kind(items)
    like.clear()
    (like.update if kind is set else like.extend)(items)
    return like


def _mapping(stored: tuple[Any, ...], like: Any, shared: Shared) -> Any:
    kind, keys, values, factory = stored
    if type(like) is not _DICTS.get(kind) and not (kind == "mapping" and isinstance(like, Mapping)):
        if kind == "mapping" or (kind == "defaultdict" and factory not in _FACTORIES):
            raise NotPlain  # Only the script's own code can make one.
        like = collections.defaultdict(_FACTORIES[factory or ""]) if factory else _DICTS[kind]()
    items = {}
    for key, value in zip(keys, values, strict=True):
        key = decode(key, None, shared)
        try:
            present = like[key]  # A defaultdict makes an empty value of the right kind here.
        except KeyError:
            present = None
        items[key] = decode(value, present, shared)
    like.clear()
    for key, value in items.items():
        like[key] = value
    return like
