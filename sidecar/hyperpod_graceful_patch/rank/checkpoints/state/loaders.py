"""What we need to know of a data loader: its parts, its workers, and how to skip by index."""

import collections
import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from . import generators, objects
from .tensors import torch

_PARTS = ("dataset", "batch_sampler", "sampler", "collate_fn", "transform")
_MOST_PARTS = 64
_RANDOM = re.compile(r"rand|shuffle|choice|bernoulli|multinomial|uniform|rng", re.IGNORECASE)


def parts(loader: Any) -> dict[str, Any]:
    """The loader's datasets, samplers and collator, by their paths."""
    found: dict[int, tuple[str, Any]] = {}
    queue = [("loader", loader)]
    for path, each in itertools.islice(queue, _MOST_PARTS):
        part = each.skipped_in if type(each) is Skipping else each
        # A dataset of Hugging Face's is told its epoch at each start, and shares that with its workers.
        if (
            id(part) in found
            or not hasattr(part, "__dict__")
            or type(part).__module__.startswith("datasets.")
        ):
            continue
        found[id(part)] = path, part
        own = vars(part)
        queue += [(f"{path}.{name}", own[name]) for name in _PARTS if name in own]
        if isinstance(own.get("datasets"), list | tuple):
            queue += [(f"{path}[{index}]", inner) for index, inner in enumerate(own["datasets"])]
    return dict(found.values())


def is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def is_indexed(loader: Any) -> bool:
    """Whether it gets its batches from torch's own iterator, by the indices of a sampler."""
    data = torch().utils.data
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    iterate = type(loader).__iter__
    return iterate is data.DataLoader.__iter__ or "super" in iterate.__code__.co_names


def has_workers(loader: Any) -> bool:
    return bool(getattr(loader, "num_workers", 0))


def has_live_workers(loader: Any) -> bool:
    return (
        bool(getattr(loader, "persistent_workers", False)) and getattr(loader, "_iterator", None) is not None
    )


def start_workers(loader: Any) -> None:
    """Persistent workers draw their seed once, so a resumed run must not draw it in a later epoch."""
    if getattr(loader, "persistent_workers", False) and not has_live_workers(loader):
        with generators.preserved():
            iter(loader)


def stop_workers(loader: Any) -> None:
    if has_live_workers(loader):
        loader._iterator._shutdown_workers()
        loader._iterator = None


def is_random_in_workers(loader: Any) -> bool:
    """By the names in its code. A stream is read again from the start, which repeats its workers' choices."""
    if not has_workers(loader) or not (is_indexed(loader) or getattr(loader, "persistent_workers", False)):
        return False
    for path, part in parts(loader).items():
        if "sampler" in path or path == "loader":
            continue
        if getattr(part, "mlm", False) is True or (path.endswith("transform") and "Random" in repr(part)):
            return True
        methods = [getattr(part, name, None) for name in ("__getitem__", "__iter__", "__call__")]
        codes = [getattr(each, "__code__", None) for each in [part, *methods]]
        own = objects.is_scripts_own(type(part)) or codes[0] is not None
        if own and any(_RANDOM.match(name) for code in codes if code for name in code.co_names):
            return True
    return False


class Skipping:
    """A sampler whose first pass leaves out its first batches, without loading them."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.skipped_in, self._count = sampler, count
        self.after_skipping: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[Any]:
        return self._rest(iter(self.skipped_in))

    def __len__(self) -> int:
        return len(self.skipped_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "skipped_in"), name)

    def _rest(self, indices: Iterator[Any]) -> Iterator[Any]:
        count, self._count = self._count, 0
        collections.deque(itertools.islice(indices, count), maxlen=0)
        then, self.after_skipping = self.after_skipping, lambda: None
        then()
        yield from indices


@contextlib.contextmanager
def skipping(loader: Any, count: int) -> Iterator[Skipping]:
    # Through vars(), because torch refuses to set these attributes on a loader that is in use.
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name]
    vars(loader)[name] = found = Skipping(sampler, count)
    if has_live_workers(loader):
        loader._iterator._index_sampler = found
    try:
        yield found
    finally:
        vars(loader)[name] = sampler
