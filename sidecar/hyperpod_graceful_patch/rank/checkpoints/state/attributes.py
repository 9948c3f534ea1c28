"""The plain data in objects' attributes that has changed since a loop began."""

import contextlib
import re
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from . import generators, objects, plain
from .tensors import torch

_TIME_NAME = re.compile(r"time|clock|stamp|began|started|_at$|(^|_)(t\d?|tic|start)$")
_READY_FLAG = re.compile(r"init|ready|set_?up|built|made|created|opened|loaded|first|started")
_OPAQUE = object()
_SMALL = 100  # as a budget of plain.Encoder

Changes = dict[str, dict[str, Any]]  # by the holder's path and the attribute's name


@dataclass(frozen=True)
class _Before:
    signature: Any  # _OPAQUE for what is not plain
    identity: int
    length: int | None
    value: Any  # _OPAQUE unless it is small


class Attributes:
    def __init__(
        self, holders: dict[str, Any], budget: int, of_data: bool = False, ignored: Collection[str] = ()
    ) -> None:
        """A dataset's attributes may be a cache, which is of use only whole: `of_data` keeps all or none."""
        self._budget, self._of_data, self._ignored = budget, of_data, ignored
        self._began = time.time(), time.monotonic()
        self._before = {path: dict(self._baseline(holder)) for path, holder in holders.items()}
        self.lost: set[str] = set()  # what has changed, matters to training and cannot be stored

    def changes(self, holders: dict[str, Any]) -> Changes:
        found = {path: self._of(path, holder) for path, holder in holders.items()}
        return {path: changed for path, changed in found.items() if changed}

    def restore(self, changes: Changes, holders: dict[str, Any]) -> list[str]:
        """Also undoes the changes that are not among these. Returns what could not be put back."""
        undone = {
            path: {
                name: before.value
                for name in changed
                if (before := self._before.get(path, {}).get(name)) and before.value is not _OPAQUE
            }
            for path, changed in self.changes(holders).items()
        }
        paths = {*undone, *changes}
        return apply({path: {**undone.get(path, {}), **changes.get(path, {})} for path in paths}, holders)

    def _of(self, path: str, holder: Any) -> dict[str, Any]:
        changed, has_opaque_change, known = {}, False, self._before.get(path, {})
        for name, value in self._attributes(holder):
            before = known.get(name)
            # A reading of the clock is left out: the time between two starts is not spent training.
            if self._is_a_time(name, value) or (before and not self._differs(name, value, before)):
                continue
            try:
                changed[name] = plain.Encoder(self._budget, self._of_data).encode(value)
            except plain.NotPlain:
                has_opaque_change = has_opaque_change or not _is_bookkeeping(value)
                if _matters(value) and not name.startswith("_") and objects.is_scripts_own(type(holder)):
                    self.lost.add(f"{path}.{name}")
        if has_opaque_change and self._of_data:
            return {name: value for name, value in changed.items() if plain.is_generator(value)}
        if has_opaque_change:
            # A flag may say that the object which we cannot store has been made already.
            return {n: v for n, v in changed.items() if not (isinstance(v, bool) and _READY_FLAG.search(n))}
        return changed

    def _differs(self, name: str, value: Any, before: _Before) -> bool:
        if generators.kind_of(value) or (type(value) is int and name.endswith("seed")):
            return True  # The next start may draw another seed.
        if _length(value) != before.length:
            return True
        if before.signature is _OPAQUE:
            return id(value) != before.identity
        return bool(self._signature(value) != before.signature)

    def _is_a_time(self, name: str, value: Any) -> bool:
        if type(value) is not float or not _TIME_NAME.search(name):
            return False
        now = time.time(), time.monotonic()
        return any(began <= value <= end for began, end in zip(self._began, now, strict=True))

    def _baseline(self, holder: Any) -> Iterator[tuple[str, _Before]]:
        for name, value in self._attributes(holder):
            yield name, _Before(self._signature(value), id(value), _length(value), _if_small(value))

    def _attributes(self, holder: Any) -> list[tuple[str, Any]]:
        return [each for each in objects.attributes(holder).items() if each[0] not in self._ignored]

    def _signature(self, value: Any) -> Any:
        try:
            return plain.Signer(self._budget, self._of_data).encode(value)
        except plain.NotPlain:
            return _OPAQUE


def apply(changes: Changes, holders: dict[str, Any]) -> list[str]:
    missed = sorted(path for path in changes if path not in holders)
    for path in changes.keys() - missed:
        present = vars(holders[path])
        for name, stored in changes[path].items():
            try:
                present[name] = plain.decode(stored, present.get(name))
            except plain.NotPlain:
                missed.append(f"{path}.{name}")
    return missed


def _if_small(value: Any) -> Any:
    if not generators.kind_of(value):
        with contextlib.suppress(plain.NotPlain):
            return plain.Encoder(_SMALL, by_size=True).encode(value)
    return _OPAQUE


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | dict | set) else None


def _matters(value: Any) -> bool:
    """An iterator has a place in some data, and a container is only here if it is too large or not plain."""
    return isinstance(value, list | dict) or (isinstance(value, Iterator) and not hasattr(value, "fileno"))


def _is_bookkeeping(value: Any) -> bool:
    return isinstance(value, torch().device | torch().dtype)
