"""A rank's notes, kept as the changes from one to the next, and how a missing one is worked out."""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

_KEPT = 12  # Ranks are at most one update apart, and an update is followed by at most five marks.

# The kinds of a note's parts. Those in _LENIENT are only logged, or differ between any two runs.
ATTRIBUTE, CLOCK, GENERATOR, BUFFERS, READER = "attribute", "clock", "generator", "buffers", "reader"
OWN, BASE, SHARED, VOLATILE, DOUBT, STORE = "own", "base", "shared", "volatile", "doubt", "store"
OBJECT = "object"
FIRST_LOSS = "first loss"  # A survivor adds it to its own note once a rank is lost.
_LENIENT = (CLOCK, OWN)
_NOT_STATE = (BASE, VOLATILE, DOUBT, STORE)

Key = tuple[str, Hashable, int | None]  # the kind, a name, and an item's index in a list that grows
Note = dict[Key, Any]
Changes = dict[Key, Any]  # None removes a part


class Point(NamedTuple):
    update: int  # counted from this start's first
    mark: int  # 0 comes just before that update, and is no mark


class History:
    def __init__(self) -> None:
        self._oldest: Note = {}
        self._changes: collections.deque[tuple[Point, Changes]] = collections.deque()

    def add(self, point: Point, changes: Changes) -> None:
        self._changes.append((point, changes))
        if len(self._changes) > _KEPT:
            _apply(self._oldest, self._changes.popleft()[1])

    def copy(self) -> "History":
        other = History()
        other._oldest, other._changes = dict(self._oldest), self._changes.copy()
        return other

    @property
    def latest(self) -> Point:
        return self._changes[-1][0] if self._changes else Point(0, 0)

    def at(self, wanted: Point) -> Note | None:
        note = dict(self._oldest)
        for point, changes in self._changes:
            _apply(note, changes)
            if point == wanted:
                return note
        return None


class Draft:
    """The note that is being written. It tells what has changed since the last one."""

    def __init__(self) -> None:
        self._parts: Note = {}
        self._changes: Changes = {}

    def set(self, kind: str, name: Hashable, value: Any, index: int | None = None) -> None:
        if self._parts.get(key := (kind, name, index)) != value:
            self._changes[key] = self._parts[key] = value

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, {}
        return changes


class InDoubt(Exception):
    """The text says what cannot be vouched for."""


def worked_out(theirs: Note, before: Note, after: Note) -> Note:
    """A rank's note at the first mark after an update, when it was lost between the two.

    `theirs` is its note from just before the update, and the others are a survivor's. All ranks run the same
    code, so what the survivor left alone it left alone too, and what was alike on both has changed alike.
    """
    if only_theirs := {*theirs.get((VOLATILE, None, None), ())} - {*after.get((VOLATILE, None, None), ())}:
        raise InDoubt(f"{name_of(min(only_theirs, key=repr))} changes after an update on that rank alone")
    changed, differing = _differences(before, after), _differences(before, theirs)
    # What has changed for the first time was alike before, and that says nothing.
    differing |= {each for each in changed - {key[:2] for key in before} if each[0] != SHARED}
    if unknown := [each for each in changed & differing if each[0] not in _LENIENT]:
        raise InDoubt(
            f"{name_of(min(unknown, key=repr))} changes after an update, on each rank in its own way"
        )
    kept = {key: value for key, value in theirs.items() if key[:2] not in changed}
    return kept | {key: value for key, value in after.items() if key[:2] in changed}


def state_in(changes: Changes) -> set[tuple[str, Hashable]]:
    """The names of those changes that bear on training."""
    return {key[:2] for key in changes if key[0] not in _NOT_STATE and key[0] not in _LENIENT}


def name_of(part: tuple[str, Hashable]) -> str:
    kind, name = part
    if kind == ATTRIBUTE and isinstance(name, tuple):
        return ".".join(name[1:])
    names = {
        OBJECT: f"`{name}`",
        GENERATOR: f"the {name} generator",
        BUFFERS: "a buffer",
        READER: "the place in the data",
    }
    return names.get(kind, "a large attribute")


def _differences(first: Note, second: Note) -> set[tuple[str, Hashable]]:
    keys = (key for key in first.keys() | second.keys() if key[0] not in _NOT_STATE)
    return {key[:2] for key in keys if first.get(key) != second.get(key)}


def _apply(note: Note, changes: Changes) -> None:
    for key, value in changes.items():
        if value is None:
            note.pop(key, None)
        else:
            note[key] = value
