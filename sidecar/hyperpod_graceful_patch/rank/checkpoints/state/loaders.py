"""What we need to know of a data loader: its parts, and how to skip by index."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any

from . import generators, objects
from .tensors import torch

_PARTS = ("dataset", "batch_sampler", "sampler", "collate_fn", "transform", "data_collator")
_MOST_PARTS = 64


def parts(loader: Any) -> dict[str, Any]:
    """The loader's datasets, samplers and collator, by their paths."""
    found: dict[int, tuple[str, Any]] = {}
    queue = [("loader", loader)]
    for path, each in itertools.islice(queue, _MOST_PARTS):
        part = each.skipped_in if type(each) is Skipping else each
        # A dataset of Hugging Face's is told its epoch at each start, and shares that with its workers.
        if id(part) in found or not _has_attributes(part) or type(part).__module__.startswith("datasets."):
            continue
        found[id(part)] = path, part
        own = vars(part)
        queue += [(f"{path}.{name}", own[name]) for name in _PARTS if name in own]
        if isinstance(own.get("datasets"), list | tuple):
            queue += [(f"{path}[{index}]", inner) for index, inner in enumerate(own["datasets"])]
    return dict(found.values())


def held_generators(found: dict[str, Any]) -> dict[str, Any]:
    """The generators that helpers of the parts hold, such as the transforms of a pipeline."""
    held: dict[str, Any] = {}
    seen = {id(each) for each in found.values()}
    queue = [(f"{path}.{name}", each) for path, part in found.items() for name, each in _members(part)]
    for path, each in itertools.islice(queue, 4 * _MOST_PARTS):
        if id(each) not in seen and not generators.kind_of(each):
            seen.add(id(each))
            members = [(f"{path}.{name}", member) for name, member in _members(each)]
            held |= {name: member for name, member in members if generators.kind_of(member)}
            queue += members
    return held


def is_indexed(loader: Any) -> bool:
    """Whether it gets its batches from torch's own iterator, by the indices of a sampler."""
    data = torch().utils.data
    return isinstance(loader, data.DataLoader) and not isinstance(loader.dataset, data.IterableDataset)


def is_sampler(part: Any) -> bool:
    return isinstance(part, torch().utils.data.Sampler)


def length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # A stream has no length.
        return None


class Skipping:
    """A sampler whose first pass leaves out its first batches, without loading them."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.skipped_in, self._count = sampler, count
        self._indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self._indices = iter(self.skipped_in)
        return self._rest(self._indices)

    def __len__(self) -> int:
        return len(self.skipped_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "skipped_in"), name)

    def skip(self) -> None:
        count, self._count = self._count, 0
        collections.deque(itertools.islice(self._indices, count), maxlen=0)

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        self.skip()
        yield from indices


@contextlib.contextmanager
def with_sampler(loader: Any, sampler: Any) -> Iterator[None]:
    # Through vars(), because torch refuses to set these attributes on a loader that is in use.
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    before, vars(loader)[name] = vars(loader)[name], sampler
    if loader._iterator is not None:
        loader._iterator._index_sampler = sampler
    try:
        yield
    finally:
        vars(loader)[name] = before
        if loader._iterator is not None:
            loader._iterator._index_sampler = before


def _has_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, type | types.ModuleType)


def _members(value: Any) -> list[tuple[object, Any]]:
    members: Any = ()
    if isinstance(value, types.MethodType):
        members = [("self", value.__self__)]
    elif type(value) in (list, tuple) and len(value) <= _MOST_PARTS:
        members = enumerate(value)
    elif _has_attributes(value) and not isinstance(value, torch().Tensor):
        members = objects.attributes(value).items()
    return [(key, each) for key, each in members if not isinstance(each, str | int | float | dict | None)]
