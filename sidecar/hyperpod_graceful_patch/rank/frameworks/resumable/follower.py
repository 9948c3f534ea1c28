"""A resumable loop, as the survivors of a lost rank need it."""

from typing import Any

from ...checkpoints.state.reader import Reader
from ...checkpoints.state.training import Stored
from ...rescue.follower import Follower, OfRank, Place
from .keywords import Keywords
from .position import Position
from .updates import Updates


class ResumableFollower(Follower):
    def __init__(self, keywords: Keywords, updates: Updates, position: Position) -> None:
        self.is_in_batch = False
        self._keywords, self._updates, self._position = keywords, updates, position

    def place(self, is_first_of_pass: bool) -> Place:
        """Before a pass's first batch lie all the lines that end an epoch and begin the next."""
        return Place(precedes_hooks=is_first_of_pass, follows_hooks=is_first_of_pass)

    def counters(self) -> list[dict[Any, Any] | list[Any]]:
        return [vars(self._updates), vars(self._position)]

    def readers(self) -> list[tuple[Reader, int]]:
        position = self._position
        source, given = position.sources.get(position.passes - 1), position.index + self.is_in_batch
        return [(source.reader, source.reader.count - given)] if source and given else []

    def own(self) -> dict[str, Any]:
        return {}

    def objects(self) -> dict[str, Any]:
        return self._keywords.small()

    def large_objects(self) -> dict[str, Any]:
        return self._keywords.large(self._keywords.small())

    def wrapped_model(self) -> Any:
        return self._keywords.wrapped

    def of_rank(self) -> Stored:
        return {
            name: each
            for name, each in self._position.capture().items()
            if name in ("epoch_start", "sources")
        }

    def assemble(self, stored: Stored, rank: OfRank) -> Stored:
        position = {**stored["position"], **rank.seldom, "objects": rank.objects}
        for reader in rank.readers:
            source = position["sources"][position["passes"] - 1]
            source["reader"] = reader | {"own": None} if source["iteration"] is not None else reader
        return {"position": position}
