"""Follows the attributes of a loop's objects from step to step, at a small part of what a snapshot costs.

A snapshot tells which attributes have changed so far. Until the next one only those are read, and any other
that gets a new value or a new length.
"""

import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Any

from ..checkpoints.state import clocks, generators, objects, plain, tensors
from ..checkpoints.state.attributes import Changes, Key
from ..checkpoints.state.tensors import torch
from . import notes
from .packing import GeneratorStates, pack, unpack

_LARGEST = 64 * 1024  # bytes of one attribute in a note
_BUDGET = 2000  # see plain.Encoder
_ABSENT = object()
_CONTAINERS = (list, dict, set)


class _Small(plain.Encoder):
    def _admit(self, count: int, address: int) -> None:
        self._spend(20 + count * _BUDGET // _LARGEST)

    def _tensor(self, value: Any) -> Any:
        return ("tensor", value, not value.is_cpu)  # It is packed at once, so it needs no copy.


class _Holder:
    def __init__(self, path: str, holder: Any) -> None:
        self.path, self.kind, self.live = path, type(holder), vars(holder)
        self.seen = dict(self.live)


class AttributeWatch:
    """`owner` tells these objects from others in the same note."""

    def __init__(self, draft: notes.Draft, owner: str) -> None:
        self.large: set[Key] = set()  # They are in no note, so a save takes them from a survivor.
        self._draft, self._owner = draft, owner
        self._holders: dict[str, _Holder] = {}
        self._shared = plain.Shared({})
        self._mutable: set[Key] = set()  # Those are read each time.
        self._rebound: set[Key] = set()
        self._opaque: set[Key] = set()
        self._lengths: dict[Key, tuple[Any, int]] = {}  # of the containers that have not changed yet
        self._logs: dict[Key, list[Any]] = {}  # the lists that grow, as far as they have been noted
        self._noted: set[Key] = set()
        self._states = GeneratorStates()
        self._known: set[Key] = set()  # Those have changed at some time.

    def follow(
        self, holders: dict[str, Any], changes: Changes, rebound: Collection[Key], shared: plain.Shared
    ) -> None:
        """Goes on from a snapshot, which has found these changes."""
        self._holders = {path: _Holder(path, each) for path, each in holders.items()}
        self._shared, self._rebound = shared, {*rebound}
        changed = {(path, name) for path, names in changes.items() for name in names}
        for key in self._noted - changed:
            self._drop(key)
        for key in changed:
            self._note(key)
        self._known |= changed
        self._lengths = {
            (path, name): (value, len(value))
            for path, each in holders.items()
            for name, value in objects.attributes(each).items()
            if isinstance(value, _CONTAINERS) and (path, name) not in changed
        }

    def read(self) -> bool:
        """Returns False if so much has changed that only a snapshot will do."""
        due, is_enough = set(self._mutable), True
        for holder in self._holders.values():
            live, seen = holder.live, holder.seen
            if len(live) != len(seen):
                is_enough = False
            elif any(map(operator.is_not, live.values(), seen.values())):
                for name in itertools.compress(
                    live, map(operator.is_not, live.values(), map(seen.get, live))
                ):
                    is_enough &= name != "training"
                    if objects.is_state(holder.kind, name) and not callable(live[name]):
                        due.add((holder.path, name))
                        self._rebound.add((holder.path, name))
                holder.seen = dict(live)
        for key in [key for key, (value, length) in self._lengths.items() if len(value) != length]:
            due.add(key)
            del self._lengths[key]
        # A first change may be of a flag, and only a snapshot shows the hook or the layer that it stands for.
        is_enough &= due <= self._known
        self._known |= due
        for key in due:
            self._note(key)
        return is_enough

    def unseen(self, changes: Changes) -> Iterator[Key]:
        """Those of the changes that may have been made before the last note, and are not in it."""
        for path, names in changes.items():
            for name in names:
                key, holder = (path, name), self._holders.get(path)
                if key in self._noted or key in self.large or key in self._opaque:
                    continue
                value, length = self._lengths.get(key, (None, None))
                is_later = holder and holder.live.get(name) is not holder.seen.get(name)
                if not (is_later or (value is not None and len(value) != length)):
                    yield key

    def _note(self, key: Key) -> None:
        value = self._holders[key[0]].live.get(key[1], _ABSENT)
        if key in self.large:
            return
        if type(value) in plain.SCALARS:
            self._mutable.discard(key)
            reading = clocks.encode(value)
            self._put(key, notes.CLOCK if reading else notes.ATTRIBUTE, pack(reading or plain.encode(value)))
            return
        self._mutable.add(key)
        if type(value) is list and self._note_log(key, value):
            return
        if kind := generators.kind_of(value):
            state = generators.get(value, kind)
            packed: bytes | None = self._states.pack(key, state, lambda _: pack(plain.encode(value)))
        else:
            packed = self._packed(key, value)
        if packed:
            self._put(key, notes.ATTRIBUTE, packed)

    def _note_log(self, key: Key, value: list[Any]) -> bool:
        """Each item of a list that grows is noted once, so that the list costs no more at each step."""
        before = self._logs.get(key)
        length = self._lengths.get(key, (None, len(value)))[1] if before is None else len(before)
        if before is None and length == len(value):
            self._lengths[key] = value, len(value)
            return False
        self._lengths.pop(key, None)
        is_longer = before is not None and len(value) >= len(before) and all(map(operator.is_, value, before))
        before = self._logs[key] = before if before is not None and is_longer else []
        for index in range(len(before), len(value)):
            if not (packed := self._packed(key, value[index])):
                return True
            self._draft.set(notes.ATTRIBUTE, (self._owner, *key), packed, index)
            before.append(value[index])
        self._put(key, notes.ATTRIBUTE, len(value))
        return True

    def _packed(self, key: Key, value: Any) -> bytes | None:
        encoded = _Small(_BUDGET, shared=self._shared.afresh()).encode_or(value, _ABSENT)
        if encoded is not _ABSENT:
            return pack(encoded)
        self._drop(key)
        is_large = plain.Signer(shared=self._shared.afresh()).encode_or(value, _ABSENT) is not _ABSENT
        (self.large if is_large else self._opaque).add(key)
        return None

    def _put(self, key: Key, kind: str, value: bytes | int) -> None:
        self._noted.add(key)
        for each in (notes.ATTRIBUTE, notes.CLOCK):
            self._draft.set(
                each, (self._owner, *key), (value, key in self._rebound) if each == kind else None
            )

    def _drop(self, key: Key) -> None:
        self._noted.discard(key)
        self._mutable.discard(key)
        self._logs.pop(key, None)
        for kind in (notes.ATTRIBUTE, notes.CLOCK):
            self._draft.set(kind, (self._owner, *key), None)


def in_note(note: notes.Note, owner: str) -> tuple[Changes, list[Key]]:
    """As a snapshot has them: the changes, and which attributes have been given another object."""
    changes: Changes = {}
    rebound = []
    for (kind, name, index), part in note.items():
        if (
            kind in (notes.ATTRIBUTE, notes.CLOCK)
            and index is None
            and isinstance(name, tuple)
            and name[0] == owner
        ):
            value, is_rebound = part
            if isinstance(value, int):
                stored = ("list", [unpack(note[kind, name, at]) for at in range(value)], None)
            else:
                stored = unpack(value)
            changes.setdefault(name[1], {})[name[2]] = stored
            rebound += [(name[1], name[2])] * is_rebound
    return changes, rebound


def signature(value: Any, shared: plain.Shared) -> str:
    """Of a large attribute."""
    return tensors.digest(repr(plain.Signer(shared=shared.afresh()).encode_or(value, None)))


def is_scanned(path: str, holder: Any, changes: Changes, outermost: Collection[str]) -> bool:
    """A library's layers are many, and seldom change an attribute."""
    is_layer = isinstance(holder, torch().nn.Module) and objects.is_librarys_module(holder)
    return not is_layer or path in changes or path in outermost
