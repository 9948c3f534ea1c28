"""A rank's place in one data loader, from step to step."""

import pickle
from typing import Any

from ..checkpoints.state import loaders, objects, plain
from ..checkpoints.state.reader import Reader, Stored
from . import attributes, notes
from .packing import GeneratorStates, pack, unpack, unpack_all


class ReaderWatch:
    """A batch that was read ahead is too large for a note, so the note says how to make it again."""

    def __init__(self, draft: notes.Draft, number: int) -> None:
        self._draft, self._number = draft, number
        self._attributes = attributes.AttributeWatch(draft, f"reader {number}")
        self._workers: set[tuple[str, int]] = set()
        self._noted_fetch: Any = None
        self._states = GeneratorStates()
        self.reader: Reader | None = None

    def follow(self, reader: Reader, ahead: int) -> Stored:
        """Returns the position in full, of which a note holds only what each step changes."""
        position, parts = {**reader.capture(0), "ahead": []}, loaders.parts(reader.loader)
        self.reader, self._held = reader, loaders.held_generators(parts)
        self._is_stateful = objects.is_stateful(reader.loader)
        self._attributes.follow(parts, position["now"]["attributes"], (), plain.Shared({}))
        self.read(ahead)
        return position

    def read(self, ahead: int) -> bool:
        reader, put, number = self.reader, self._draft.set, self._number
        assert reader and reader.trail
        ahead = max(0, min(ahead, reader.count))
        trained = reader.count - ahead
        put(notes.READER, (number, "count"), (trained, ahead))
        if self._held:
            put(notes.READER, (number, "held"), pack(plain.encode(self._held)))
        if self._is_stateful:
            put(notes.READER, (number, "own"), pack(plain.encode_if_plain(reader.loader.state_dict())))
        reader.trail.keep(trained)
        fetch = reader.trail.draws_before(trained) if ahead else None
        if fetch is not self._noted_fetch:
            self._noted_fetch = fetch
            put(notes.READER, (number, "fetch"), fetch and tuple(tuple(each) for each in fetch))
            for group, found in enumerate(fetch or ()):
                for name, state in found.items():
                    key: tuple[Any, ...] = ("fetch", group, name)
                    put(notes.READER, (number, *key), self._states.pack(key, state))
        if (workers := reader.workers).count:
            rounds = {"last_round": workers.carried(ahead + trained % workers.count)}
            rounds["workers"] = workers.carried() if workers.persist else {}
            states = {(name, at): each for name, found in rounds.items() for at, each in found.items()}
            for key in self._workers | states.keys():
                state = states.get(key)
                put(
                    notes.READER,
                    (number, *key),
                    state if state is None or type(state) is bytes else pack(state),
                )
            self._workers = set(states)
        return self._attributes.read()


def in_note(note: notes.Note, number: int, full: Stored) -> Stored:
    """As Reader.capture would have given it."""
    parts = {
        name[1:]: part
        for (kind, name, _), part in note.items()
        if kind == notes.READER and isinstance(name, tuple) and name[0] == number
    }
    trained, ahead = parts["count",]
    changes = attributes.in_note(note, f"reader {number}")[0]
    now = {**full["now"], "generators": plain.encode(unpack_all(note, notes.GENERATOR))}
    now["attributes"] = {
        **now["attributes"],
        **{p: now["attributes"].get(p, {}) | x for p, x in changes.items()},
    }
    position = {**full, "now": now, "trained": trained, "ahead": [None] * ahead}
    for owner, name in ((now, "held"), (position, "own")):
        if (name,) in parts:
            owner[name] = unpack(parts[name,])
    for owner, name in ((now, "workers"), (position, "last_round")):
        owner[name] = {key[1]: pickle.loads(part) for key, part in parts.items() if key[0] == name}
    if (upcoming := parts.get(("next",))) and upcoming[0] == trained:
        position["next"] = upcoming[1]
    if ("fetch",) in parts:
        groups = enumerate(parts["fetch",])
        draws = tuple({name: unpack(parts["fetch", at, name]) for name in names} for at, names in groups)
        position["before_ahead"] = plain.encode(draws)
    return position
