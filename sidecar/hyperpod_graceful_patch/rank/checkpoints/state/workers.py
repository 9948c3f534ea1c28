"""The generators in a DataLoader's workers. Each batch carries its worker's, for a new worker to take."""

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .... import log
from ...errors import describe
from ...wrapping import Hooks, replaced
from . import attributes, generators, loaders, objects, plain
from .libraries import by_class
from .tensors import torch

States = dict[int, Any]  # by worker
Guard = Callable[[], contextlib.AbstractContextManager[None]]  # keeps our errors from ending the training


class _Carried(NamedTuple):
    batch: Any
    worker: int
    state: bytes  # It is pickled, since each tensor would go through shared memory.
    error: str = ""  # why there is no state


class Workers:
    """Follows the workers of one loader. They take its batches in turn, from the first worker on."""

    def __init__(self, loader: Any, ahead: int, guard: Guard) -> None:
        self._loader, self._guard = loader, guard
        self.count: int = getattr(loader, "num_workers", 0) if _is_torchs(loader) else 0
        self._latest: States = {}
        self._recent: collections.deque[States] = collections.deque(maxlen=self.count + ahead)

    @property
    def persist(self) -> bool:
        return has_live_workers(self._loader)

    def states(self, back: int = 0) -> States:
        """As they were that many batches ago."""
        found = self.carried(back)
        return {worker: pickle.loads(each) if type(each) is bytes else each for worker, each in found.items()}

    def carried(self, back: int = 0) -> States:
        """As `states`, but those that a batch has carried are still pickled."""
        return self._recent[-back] if 0 < back <= len(self._recent) else self._latest

    @contextlib.contextmanager
    def followed(self, states: States | None = None) -> Iterator[None]:
        """Around the start of a pass. Workers that start in here are given these states."""
        if not self.count:
            yield
            return
        if not self.persist:
            self._latest = dict(states or {})
        self._recent.clear()
        with replaced(self._loader, "_get_iterator", self._make_iterator):
            yield

    def start(self, states: States) -> None:
        """Persistent workers draw their seed once, so a resumed run must not draw it in a later epoch."""
        stop(self._loader)
        with self.followed(states):
            start(self._loader)

    def _make_iterator(self) -> Any:
        loader = self._loader
        collate = _Collate(loader.collate_fn)
        init = functools.partial(_start_worker, loader.worker_init_fn, collate, self.states())
        with replaced(loader, "collate_fn", collate), replaced(loader, "worker_init_fn", init):
            iterator = type(loader)._get_iterator(loader)
        # The iterator unpacks the batches, since the script may read from persistent workers without us.
        iterator.__class__, iterator.follower = _unpacking(type(iterator)), self._note
        return iterator

    def _note(self, carried: _Carried) -> None:
        if carried.error:
            with self._guard():
                raise RuntimeError(f"in a worker of the data loader, {carried.error}")
            return
        self._recent.append(self._latest)
        self._latest = {**self._latest, carried.worker: carried.state}


def has_live_workers(loader: Any) -> bool:
    return bool(
        getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None
    )


def start(loader: Any) -> None:
    """Starts persistent workers, and gives them nothing to load."""
    if getattr(loader, "persistent_workers", False) and _is_torchs(loader) and not has_live_workers(loader):
        with generators.preserved(), loaders.with_sampler(loader, ()):
            torch().utils.data.DataLoader.__iter__(loader)


def stop(loader: Any) -> None:
    if has_live_workers(loader):
        loader._iterator._shutdown_workers()
        loader._iterator = None


def _is_torchs(loader: Any) -> bool:
    kind = torch().utils.data.DataLoader
    return getattr(type(loader), "_get_iterator", None) is kind._get_iterator


@by_class
def _unpacking(kind: Any) -> Any:
    def _next_data(self: Any) -> Any:
        carried = kind._next_data(self)
        self.follower(carried)
        return carried.batch

    return type(kind.__name__, (kind,), {"_next_data": _next_data})


# The rest runs in a worker.


class _Collate:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> _Carried:
        batch, info = self._collate(samples), torch().utils.data.get_worker_info()
        try:
            return _Carried(batch, info.id, self._state(info.seed))
        except Exception as error:
            log.ignored()
            return _Carried(batch, info.id, b"", describe(error))

    def _state(self, seed: int) -> bytes:
        parts, held = self.parts
        own = {
            path: {name: each for name, each in objects.attributes(part).items() if generators.kind_of(each)}
            for path, part in parts.items()
        }
        state = {
            "process": plain.encode(generators.of_process()),
            "parts": {
                path: {n: plain.encode(each) for n, each in found.items()} for path, found in own.items()
            },
            "held": plain.encode(held),
            "seed": plain.encode(seed),
        }
        return pickle.dumps(state)

    @functools.cached_property
    def parts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        dataset = torch().utils.data.get_worker_info().dataset
        found = loaders.parts(_Roots(dataset, self._collate))
        return found, loaders.held_generators(found)


class _Roots:
    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn


def _start_worker(
    theirs: Callable[[int], None] | None, collate: _Collate, states: States, worker: int
) -> None:
    if state := states.get(worker):
        vars(torch().utils.data.get_worker_info())["seed"] = plain.decode(state["seed"])
    if theirs:
        theirs(worker)
    if state:  # A new worker opens its stream at once, which may draw. The old one had done that before.
        once = Hooks()
        once.callback(_restore, state, collate)
        once.after(torch().utils.data._DatasetKind, "create_fetcher", once.close)


def _restore(state: Any, collate: _Collate) -> None:
    parts, held = collate.parts
    generators.restore(plain.decode(state["process"]))
    attributes.apply(state["parts"], parts)
    plain.decode(state["held"], dict(held))
