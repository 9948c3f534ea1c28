"""Writes this rank's notes, and keeps the marks to which it can go back."""

import operator
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from ... import log, waiting
from .. import trackers
from ..checkpoints.identity import digest
from ..checkpoints.state import frozen, generators, norms, plain, weights
from ..checkpoints.state.training import Stored, TrainingState
from ..checkpoints.store import Store
from . import attributes, notes
from .buffers import BufferWatch
from .follower import Follower, Place
from .notes import InDoubt, Point
from .packing import GeneratorStates, pack
from .readers import ReaderWatch

SCRIPT = "script"  # the owner of the loop's own attributes in a note
_SNAPSHOT_EVERY = 512  # updates
_BATCH_SECONDS = 1.0
_VERSION = operator.attrgetter("_version")
Signatures = dict[str, str]


class Weights(NamedTuple):
    """What shows whether they have changed since a mark."""

    names: Collection[str]
    parameters: list[Any]
    versions: list[int]  # torch's own counters, which miss a change through `.data`
    signatures: Signatures | None  # of all that no note holds


class Mark(NamedTuple):
    point: Point
    step: int
    at: float  # by the monotonic clock
    place: Place
    counters: list[tuple[Any, Any]]  # each with its copy, or a list with its length
    steering: list[Any]  # the optimizers, their groups and the schedulers
    weights: Weights
    is_snapshot: bool

    def rewind(self) -> None:
        for live, before in self.counters:
            if isinstance(live, list):
                del live[before:]
            else:
                dict.clear(live)
                dict.update(live, before)


class Recorder:
    def __init__(self, state: TrainingState, follower: Follower, store: Store | None) -> None:
        self.marks: list[Mark] = []  # since the last update
        self.doubt: str | None = None  # why this training can never be saved from a mark
        self._state, self._follower, self._store = state, follower, store
        self._draft = notes.Draft()
        self._attributes, self._buffers = (
            attributes.AttributeWatch(self._draft, SCRIPT),
            BufferWatch(self._draft),
        )
        self._readers: list[ReaderWatch] = []
        self._states = GeneratorStates()
        self._needs_snapshot = True
        self._signatures: Signatures = {}  # the latest
        self._signed_large: set[tuple[str, str]] = set()
        self._volatile: frozenset[Any] = frozenset()
        self._template: object = None
        self._objects: set[str] = set()

    def before_update(self) -> notes.Changes:
        before = next(
            (each.weights.signatures for each in self.marks[-1:] if not each.place.precedes_hooks), None
        )
        if before and (name := _first_difference(before, self._sign())):
            self.doubt = f"{name} changes outside the update, and is too large to be kept at each step"
            self._draft.set(notes.DOUBT, None, self.doubt)
        self._write(self._needs_snapshot)
        self._needs_snapshot = False
        return self._draft.take_changes()

    def mark(self, point: Point, step: int, place: Place) -> notes.Changes:
        # Reading all weights takes long, so that is done ever more seldom.
        is_checked = point.mark == 1 and point.update & (point.update - 1) == 0
        is_due = point.mark > 1 or place.precedes_hooks or point.update % _SNAPSHOT_EVERY == 0
        is_snapshot = self._write(is_checked or is_due)
        self._needs_snapshot = place.precedes_hooks
        if self._attributes.large != self._signed_large:  # Each must be seen to be alike on all ranks.
            is_checked, self._signed_large = True, set(self._attributes.large)
        signatures = self._sign() if is_checked or place.precedes_hooks else None
        self._signatures = signatures or self._signatures
        if is_checked and signatures is not None:
            others = {name: each for name, each in signatures.items() if name not in self._named}
            self._draft.set(notes.SHARED, None, others or None)
        found, groups, schedulers = self._steering()
        counters: list[Any] = [*self._follower.counters(), *groups, *(each.__dict__ for each in schedulers)]
        copies = [(each, len(each) if type(each) is list else dict.copy(each)) for each in counters]
        held = Weights(self._named, self._parameters, list(map(_VERSION, self._parameters)), signatures)
        steering = [*found, *groups, *schedulers]
        self.marks.append(Mark(point, step, time.monotonic(), place, copies, steering, held, is_snapshot))
        changes = self._draft.take_changes()
        if point.mark == 1 and not (names := notes.state_in(changes)) <= self._volatile:
            changes[notes.VOLATILE, None, None] = self._volatile = self._volatile | names
        return changes

    def vouch_for(self) -> list[Mark]:
        """The marks at which all that no note holds was as it is now. Raises InDoubt if there is none."""
        if self.doubt or not self.marks:
            raise InDoubt(self.doubt or "no step had finished since the start")
        now, changes = self._sign(), self._state.snapshot().runtime["attributes"]
        # DDP broadcasts the buffers in each forward, so a broken one may have filled them with garbage.
        large_buffers = {name: self._signatures.get(name) for name in self._large_buffers}
        names, steering = set(self._state.weights()), [id(x) for each in self._steering() for x in each]
        unseen = next(self._attributes.unseen(changes), None)

        def changed_since(mark: Mark) -> str | None:
            then = mark.weights
            if list(map(id, mark.steering)) != steering:
                return "the optimizer"
            if other := names ^ set(then.names):
                return min(other)
            if then.signatures is not None:
                return _first_difference(then.signatures, now)
            if list(map(_VERSION, then.parameters)) != then.versions:
                return "a weight"
            if unseen and not mark.is_snapshot:
                return ".".join(unseen)
            return next((name for name, each in large_buffers.items() if now.get(name) != each), None)

        if found := [mark for mark in self.marks if not changed_since(mark)]:
            return found
        raise InDoubt(f"{changed_since(self.marks[-1])} has changed since step {self.marks[-1].step} ended")

    def large_attributes(self, runtime: Stored) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for path, name in self._attributes.large:
            if name in runtime["attributes"].get(path, ()):
                found.setdefault(path, {})[name] = runtime["attributes"][path][name]
        return found

    def next_batches(self) -> notes.Note:
        """Digests, by which a resumed run sees that it is at the right place in its data."""
        found: notes.Note = {}

        def read() -> None:
            with log.suppress(Exception):  # The training thread may be inside the loader.
                for number, each in enumerate(self._readers):
                    found[notes.READER, (number, "next"), None] = each.reader and each.reader.next_digest()

        waiting.within(_BATCH_SECONDS, read)
        return dict(found)

    def _steering(self) -> tuple[list[Any], list[Any], list[Any]]:
        found, schedulers = self._state.optimizers(), self._state.parts.schedulers()
        inner = [getattr(each, "scheduler", each) for each in schedulers if each is not None]
        return found, [group for each in found for group in each.param_groups], inner

    def _write(self, as_snapshot: bool) -> bool:
        """Returns whether it has taken a snapshot."""
        put, readers = self._draft.set, self._follower.readers()
        as_snapshot = as_snapshot or not self._read(readers)
        if as_snapshot:
            self._snapshot(readers)
        for name, read in self._generators:
            put(notes.GENERATOR, name, self._states.pack(name, read()))
        for name, value in self._follower.own().items():
            put(notes.OWN, name, pack(value))
        objects = self._follower.objects()
        for name in self._objects | objects.keys():
            put(notes.OBJECT, name, pack(objects[name]) if name in objects else None)
        self._objects = set(objects)
        if self._store and self._store.template is not self._template:
            self._template = self._store.template
            put(notes.STORE, None, pack((self._template, self._store.recipe)))
        return as_snapshot

    def _read(self, readers: list[tuple[Any, int]]) -> bool:
        if [each.reader for each in self._readers] != [each for each, _ in readers]:
            return False
        is_enough = self._attributes.read() and self._buffers.read()
        return is_enough and all(
            each.read(ahead) for each, (_, ahead) in zip(self._readers, readers, strict=True)
        )

    def _snapshot(self, readers: list[tuple[Any, int]]) -> None:
        state = self._state
        runtime, found = state.snapshot().runtime, state.find()
        named, changes = weights.named(found.modules), runtime["attributes"]
        self._named, self._holders, self._stateful, self._shared = (
            named,
            found.holders,
            found.stateful,
            plain.Shared(named),
        )
        scanned = {
            p: x for p, x in found.holders.items() if attributes.is_scanned(p, x, changes, found.modules)
        }
        self._attributes.follow(scanned, changes, runtime["rebound"], self._shared)
        self._buffers.follow(found.modules, named)
        self._parameters = [each.values for each in named.values() if each.is_parameter]
        self._large_buffers = [
            n for n, x in named.items() if not (x.is_parameter or frozen.is_small_buffer(x))
        ]
        self._generators = list(generators.readers().items())
        self._readers += [
            ReaderWatch(self._draft, number) for number in range(len(self._readers), len(readers))
        ]
        del self._readers[len(readers) :]
        positions = [watch.follow(*each) for watch, each in zip(self._readers, readers, strict=True)]
        base = {
            "runtime": {**runtime, "attributes": None, "generators": None},
            "readers": positions,
            "of_rank": self._follower.of_rank(),
            "trackers": trackers.current(),
        }
        self._draft.set(notes.BASE, None, pack(base))

    def _sign(self) -> Signatures:
        state = self._state
        large = {
            name: each.values for name, each in state.weights().items() if not frozen.is_small_buffer(each)
        }
        found = {name: repr(each) for name, each in norms.measure(large).items()}
        for path, name in self._attributes.large:
            value = getattr(self._holders.get(path), "__dict__", {}).get(name)
            found[f"{path}.{name}"] = attributes.signature(value, self._shared)
        for path, stored in (state.state_dicts() | self._follower.large_objects()).items():
            found[path] = digest(attributes.signature(stored, self._shared))
        return found


def _first_difference(before: Signatures, now: Signatures) -> str | None:
    return next((name for name, each in before.items() if now.get(name) != each), None)
