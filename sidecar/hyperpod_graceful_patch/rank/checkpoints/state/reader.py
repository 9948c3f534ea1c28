"""Follows a loop's place in one data loader, and goes back to it in a resumed run.

A pass over the data is repeated from the generators as they were when it began, which gives the same
order. Frameworks read a batch ahead, and a random collator would make that one otherwise the second
time, so it is stored.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from . import attributes, generators, loaders, plain, tensors

_BUDGET = 4000  # for one attribute of a dataset, which must not be walked at every epoch
_BATCH_BUDGET = 200_000
_IGNORED = ("_iterator",)
_END = object()
OTHER_DATA = "the data differs from what the run read before"

Stored = dict[str, Any]


class Reader:
    """Stands in for the loader. `notice` gets a line for the log, and whether it tells of a difference."""

    def __init__(self, loader: Any, ahead: int, notice: Callable[[str, bool], None]) -> None:
        self.loader, self._notice = loader, notice
        self.count = 0  # the batches of this pass that the framework has fetched
        self._recent: collections.deque[Any] = collections.deque(maxlen=ahead)
        self._beginnings: list[Stored] = []  # at iter(), and at the first next()
        self._place: Stored | None = None
        self._adopted: tuple[Iterator[Any], int] | None = None  # with the batches that it had given
        self._repeats_first = 0
        self._drawn: Any = None
        self._attributes = attributes.Attributes(self._parts(), _BUDGET, of_data=True, ignored=_IGNORED)
        self._since = self._attributes  # follows what a repeated pass changes

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.loader.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loader"), name)

    def __bool__(self) -> bool:
        return True  # A stream has no length to go by.

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        place, self._place = self._place, None
        self._recent.clear()
        if place:
            return self._resumed(place)
        self.count, self._beginnings, self._adopted = 0, [self.moment()], None
        return self._fresh(iter(self.loader))

    def adopt(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        """For a pass that the script's start-up has begun, and will begin in the same way at a resume."""
        self._adopted = batches, count
        self.count, self._beginnings = count, [self.moment()]
        return self._fresh(batches)

    def length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self.loader)
        return None

    def moment(self) -> Stored:
        return {
            "generators": plain.encode(generators.of_process()),
            "attributes": self._attributes.changes(self._parts()),
            "live_workers": loaders.has_live_workers(self.loader),
        }

    def capture(self, ahead: int) -> Stored:
        """`ahead` is how many of the fetched batches have not been trained on yet."""
        ahead = max(0, min(ahead, self.count))
        known = list(self._recent)[-ahead:] if ahead else []
        return {
            "now": self.moment(),
            "length": self.length(),
            "beginnings": self._beginnings,
            "adopted": self._adopted is not None,
            "trained": self.count - ahead,
            "ahead": [None] * (ahead - len(known)) + [_encoded(batch) for batch in known],
            "own": _encoded(self.loader.state_dict()) if loaders.is_stateful(self.loader) else None,
        }

    def restore(self, stored: Stored, between_passes: bool) -> None:
        """Puts back what lasts from one pass to the next."""
        if between_passes and stored["now"]["live_workers"]:
            loaders.start_workers(self.loader)
        self._attributes.restore(stored["now"]["attributes"], self._parts())

    def go_to(self, stored: Stored, repeat_first: int = 0) -> None:
        """The next pass goes on from there. It gives its first few batches once more, if asked to."""
        self._place, self._repeats_first = stored, repeat_first
        self.count, self._beginnings = stored["trained"], stored["beginnings"]

    def end_pass(self) -> None:
        """A resumed pass may end before anything is fetched, and the next one must start afresh."""
        self._place = None

    def skip(self, count: int) -> None:
        """For a place that was not stored with this loader, as after a change of the number of ranks."""
        self.go_to({"beginnings": [], "adopted": False, "trained": count, "ahead": [], "own": None})

    def _parts(self) -> dict[str, Any]:
        return loaders.parts(self.loader)

    def _go_back(self, moment: Stored) -> None:
        generators.restore(plain.decode(moment["generators"]))
        self._attributes.restore(moment["attributes"], self._parts())
        self._since = attributes.Attributes(self._parts(), _BUDGET, of_data=True, ignored=_IGNORED)

    def _go_on(self, now: Stored) -> None:
        """Returns to the present, but for the attributes that the repeated pass has set by itself."""
        touched = self._since.changes(self._parts())
        kept = {
            path: {
                name: value
                for name, value in changed.items()
                if plain.is_generator(value) or name not in touched.get(path, ())
            }
            for path, changed in now["attributes"].items()
        }
        generators.restore(plain.decode(now["generators"]))
        attributes.apply(kept, self._parts())

    def _fresh(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._beginnings.append(self.moment())
        yield from self._counted(_iterate(batches))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        remember = self._recent.append
        for batch in batches:
            self.count += 1
            remember(batch)
            yield batch

    def _resumed(self, place: Stored) -> Iterator[Any]:
        now = self.moment()
        place["beginnings"] = self._beginnings = place["beginnings"] or [now]
        self._adopted = self._adopted if place["adopted"] else None
        if place["beginnings"][0]["live_workers"]:
            loaders.start_workers(self.loader)
        elif not self._adopted:
            loaders.stop_workers(self.loader)
        first: list[Any] = []
        if self._adopted or self._repeats_first:
            first, batches = self._by_reading(place, now)
        elif place["own"] is not None and None not in place["ahead"]:
            batches = self._by_own_state(place, now)
        elif loaders.is_indexed(self.loader):
            batches = self._by_index(place, now)
        else:
            first, batches = self._by_reading(place, now)
        yield from first
        yield from self._counted(batches)

    def _open(self, place: Stored) -> Iterator[Any]:
        self._go_back(place["beginnings"][0])
        batches = _iterate(self._adopted[0] if self._adopted else iter(self.loader))
        for moment in place["beginnings"][1:]:
            self._go_on(moment)
        return batches

    def _by_own_state(self, place: Stored, now: Stored) -> Iterator[Any]:
        self._go_back(place["beginnings"][0])
        self.loader.load_state_dict(plain.decode(place["own"]))
        batches, fetched = _iterate(iter(self.loader)), []
        # torchdata stores its order. Another loader may draw it when it is first asked for a batch.
        if not any(each.__module__.startswith("torchdata") for each in type(self.loader).__mro__):
            generators.restore(plain.decode(place["beginnings"][-1]["generators"]))
            fetched = list(itertools.islice(batches, 1))
        self._go_on(now)
        return itertools.chain([plain.decode(each, {}) for each in place["ahead"]], fetched, batches)

    def _by_index(self, place: Stored, now: Stored) -> Iterator[Any]:
        with loaders.skipping(self.loader, place["trained"]) as sampler:
            batches = self._open(place)
            if place["ahead"] or loaders.has_workers(self.loader):
                sampler.after_skipping = self._note_draws
                fetched = self._as_stored(place, batches) or list(itertools.islice(batches, 1))
                self._go_on(now)
            else:
                sampler.after_skipping = lambda: self._go_on(now)
                fetched = list(itertools.islice(batches, 1))
        return itertools.chain(fetched, batches)

    def _by_reading(self, place: Stored, now: Stored) -> tuple[list[Any], Iterator[Any]]:
        count = max(0, place["trained"] - (self._adopted[1] if self._adopted else 0))
        self._notice(f"reading {count} batches again, to reach the place in the data", False)
        batches = self._open(place)
        first = list(itertools.islice(batches, min(count, self._repeats_first)))
        if len(first) + sum(1 for _ in itertools.islice(batches, count - len(first))) < count:
            self._notice(OTHER_DATA, True)
        self._note_draws()
        fetched = self._as_stored(place, batches)
        self._go_on(now)
        return first, itertools.chain(fetched, batches)

    def _as_stored(self, place: Stored, batches: Iterator[Any]) -> list[Any]:
        """Fetches the batches that were read ahead, and gives them the contents that they had."""
        fetched, differs = [], False
        for stored, batch in zip(place["ahead"], batches, strict=False):
            if stored is not None:
                digest = tensors.digest(batch)
                with contextlib.suppress(plain.NotPlain, TypeError):
                    batch = plain.decode(stored, _emptied(batch))
                differs = differs or digest != tensors.digest(batch)
            fetched.append(batch)
        # A difference is no sign of other data if random choices were made for these batches.
        if differs and (self._drawn == self._draws() or loaders.has_workers(self.loader)):
            self._notice(OTHER_DATA, True)
        return fetched

    def _note_draws(self) -> None:
        self._drawn = self._draws()

    def _draws(self) -> Any:
        held = [each for part in self._parts().values() for each in vars(part).values()]
        mine = [each for each in held if generators.kind_of(each)]
        return plain.Signer().encode([generators.of_process(), mine])


def _iterate(batches: Iterator[Any]) -> Iterator[Any]:
    """A `for` would call the iterator's own __iter__, which may start it again."""
    while (batch := next(batches, _END)) is not _END:
        yield batch


def _encoded(value: Any) -> Any:
    with contextlib.suppress(plain.NotPlain):
        return plain.Encoder(_BATCH_BUDGET).encode(value)
    return None


def _emptied(batch: Any) -> Any:
    """An empty mapping of the batch's own class. The batch itself may be a row of the dataset."""
    return type(batch)() if hasattr(batch, "keys") and type(batch) is not dict else None
