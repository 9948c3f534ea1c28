"""The plain data in objects' attributes that has changed since they were first seen, and putting it back."""

import os
import pathlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from . import clocks, generators, objects, plain
from .libraries import declared
from .tensors import torch

_OPAQUE = object()
_SMALL = 100  # as a budget of plain.Encoder
_REPLACED = ("tensor", "array", "list", "tuple", "dict")

Key = tuple[str, str]  # the holder's path and the attribute's name
Changes = dict[str, dict[str, Any]]
Glance = dict[Key, tuple[int, Any]]  # each value's id, and the value if it is small and plain


@dataclass(frozen=True)
class _Before:
    signature: Any  # _OPAQUE for what is not plain
    identity: int
    length: int | None
    value: Any  # _OPAQUE unless it is small


class Attributes:
    def __init__(
        self, holders: dict[str, Any], budget: int, of_data: bool = False, shared: plain.Shared | None = None
    ) -> None:
        """A dataset's attributes may be a cache, which is of use only whole: `of_data` keeps all or none."""
        self._budget, self._of_data = budget, of_data
        self._before = {
            (path, name): _Before(self._sign(value, shared), id(value), _length(value), _if_small(value))
            for path, name, value in _each(holders)
        }
        self.left_out: set[Key] = set()  # what has changed, is not plain, and may matter to training

    def count_as_changed(self, holders: dict[str, Any], test: Callable[[Any, Any], bool]) -> None:
        """For values that the next start may make differently. `test` gets the holder and the value."""
        for path, name, value in _each(holders):
            if test(holders[path], value):
                self._before.pop((path, name), None)

    def changes(self, holders: dict[str, Any], shared: plain.Shared | None = None) -> Changes:
        found: Changes = {}
        opaque, self.left_out, shared = set(), set(), shared or plain.Shared({})
        for path, name, value in _each(holders):
            if not self._differs((path, name), value, shared):
                continue
            encoder = plain.Encoder(self._budget, self._of_data, shared)
            if (encoded := clocks.encode(value) or encoder.encode_or(value, _OPAQUE)) is not _OPAQUE:
                found.setdefault(path, {})[name] = encoded
            else:
                opaque.add(path)
                if _matters(value) and objects.is_scripts_own(type(holders[path])):
                    self.left_out.add((path, name))
        for path in opaque & found.keys() if self._of_data else ():
            found[path] = {
                name: each for name, each in found[path].items() if plain.is_kind(each, "generator")
            }
        return found

    def with_undoing(self, changes: Changes, holders: dict[str, Any]) -> Changes:
        """Adds the first value of what has changed in this process, and had not in the one that saved."""
        found = {path: dict(each) for path, each in changes.items()}
        for path, name, value in _each(holders):
            before = self._before.get((path, name))
            is_undone = before and before.value is not _OPAQUE and not is_text(value)
            if before and is_undone and (now := _if_small(value)) is not _OPAQUE and now != before.value:
                found.setdefault(path, {}).setdefault(name, before.value)
        return found

    def _differs(self, key: Key, value: Any, shared: plain.Shared) -> bool:
        before = self._before.get(key)
        if before is None or generators.kind_of(value) or _length(value) != before.length:
            return True
        if before.signature is _OPAQUE:
            return id(value) != before.identity
        differs = bool(self._sign(value, shared) != before.signature)
        if differs and before.value is _OPAQUE:
            del self._before[key]  # A large value counts as changed from now on, which saves reading it.
        return differs

    def _sign(self, value: Any, shared: plain.Shared | None) -> Any:
        if type(value) in plain.SCALARS:
            return repr(value)
        return plain.Signer(self._budget, self._of_data, shared and shared.afresh()).encode_or(value, _OPAQUE)


def apply(
    changes: Changes,
    holders: dict[str, Any],
    shared: plain.Shared | None = None,
    rebound: Collection[Key] = (),
) -> list[str]:
    """Returns what could not be put back. Values are refilled in place, but for those in `rebound`."""
    missed, shared = sorted(path for path in changes if path not in holders), shared or plain.Shared({})
    for path, changed in changes.items():
        holder = holders.get(path)
        for name, stored in changed.items() if path in holders else ():
            if not objects.is_state(type(holder), name):
                continue
            present = vars(holder).get(name)
            is_replaced = (path, name) in rebound and any(plain.is_kind(stored, kind) for kind in _REPLACED)
            try:
                if plain.is_kind(stored, "clock"):
                    vars(holder)[name] = clocks.decode(stored, present)
                else:
                    vars(holder)[name] = plain.decode(stored, None if is_replaced else present, shared)
            except plain.NotPlain:
                missed.append(f"{path}.{name}")
            if (pid := declared(type(holder)).pid) and plain.is_kind(stored, "generator"):
                vars(holder)[pid] = os.getpid()
    return missed


def glance(holders: dict[str, Any]) -> Glance:
    """A cheap look that reads no tensor. Comparing two shows what a hook of the script has set."""
    own = {path: each for path, each in holders.items() if not objects.is_librarys_module(each)}
    return {(path, name): (id(value), _if_small(value)) for path, name, value in _each(own)}


def set_between(before: Glance, after: Glance) -> set[Key]:
    def differs(first: tuple[int, Any] | None, second: tuple[int, Any]) -> bool:
        return first is None or first[1] != second[1] or (second[1] is _OPAQUE and first[0] != second[0])

    return {key for key, seen in after.items() if differs(before.get(key), seen)}


def is_text(value: Any) -> bool:
    return isinstance(value, str | pathlib.Path)


def _each(holders: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    return ((path, *item) for path, holder in holders.items() for item in objects.attributes(holder).items())


class _NoTensors(plain.Encoder):
    def _admit(self, count: int, address: int) -> None:
        raise plain.NotPlain


def _if_small(value: Any) -> Any:
    if type(value) in (type(None), bool, str):
        return value
    return _OPAQUE if generators.kind_of(value) else _NoTensors(_SMALL).encode_or(value, _OPAQUE)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | dict | set) else None


def _matters(value: Any) -> bool:
    """Whether a value that cannot be stored may bear on training, as an iterator or a container may."""
    if isinstance(value, list | dict):
        members = list(value.values() if isinstance(value, dict) else value)
        return not (members and isinstance(members[0], torch().utils.hooks.RemovableHandle))
    return isinstance(value, Iterator) and not hasattr(value, "fileno")
