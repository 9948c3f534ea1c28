"""What the survivors' save needs from a framework's loop."""

import abc
from dataclasses import dataclass
from typing import Any

from ..checkpoints.state.reader import Reader
from ..checkpoints.state.training import Stored
from ..checkpoints.store import Save


@dataclass(frozen=True)
class Place:
    """Where in the loop a mark is."""

    pending: tuple[str, ...] = ()  # as in Marker
    at: str = ""  # in the framework's own words
    # Hooks that may change the weights come before the next update, as in an evaluation or between epochs.
    precedes_hooks: bool = False
    follows_hooks: bool = False  # Such hooks have run since the update, so no rank's note can be worked out.


@dataclass(frozen=True)
class OfRank:
    """What a Follower had given on one rank at the mark."""

    seldom: Stored  # from `of_rank`
    own: dict[str, Any]
    objects: dict[str, Any]
    readers: list[Stored]  # as Reader.capture gives them


class Follower(abc.ABC):
    # These are asked twice a step, so they must be quick.

    @abc.abstractmethod
    def counters(self) -> list[dict[Any, Any] | list[Any]]:
        """What is alike on all ranks and changes between two updates. A list must only ever grow."""

    @abc.abstractmethod
    def readers(self) -> list[tuple[Reader, int]]:
        """Each with the number of batches that it has read ahead."""

    @abc.abstractmethod
    def own(self) -> dict[str, Any]:
        """The few values that differ between ranks. Those that an update changes are only logged."""

    def objects(self) -> dict[str, Any]:
        """The small state that the script has declared, in plain.Encoder's form."""
        return {}

    # These are seldom asked.

    def large_objects(self) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def wrapped_model(self) -> Any:
        """With the DDP or FSDP around it."""

    @abc.abstractmethod
    def of_rank(self) -> Stored:
        """What else differs between ranks, and changes only in an evaluation or between epochs."""

    # These are for the save. The counters have been put back.

    def prepare(self, rank: int, place: Place, own: list[dict[str, Any]]) -> None:
        """Makes this process that rank of those that save. `own` is of each rank that it stands for."""
        return

    @abc.abstractmethod
    def assemble(self, stored: Stored, rank: OfRank) -> Stored:
        """The framework's own entries in that rank's state file. `stored` is the saver's."""

    def write_for(self, rank: int, save: Save) -> None:
        """Writes the framework's own file of that rank, if it has one. Its generators are in place."""
        return
