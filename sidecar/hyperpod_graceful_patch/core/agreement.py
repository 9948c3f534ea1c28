"""How ranks agree on the point at which they all save. Does no I/O, so tests can replay any interleaving.

Every rank numbers the points that it passes. Asked to save, it offers the last one, and passes no
other until it has heard every offer. The ranks then act at the first point after the highest offer,
which none of them can have passed.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from ..protocol.rank_link import SaveRequest

# The number of the point, and the evaluation batch since then.
Position = tuple[int, int]
# Ranks can have different numbers of evaluation batches, so each gives its last one this number.
LAST_BATCH = 2**62


class Stage(enum.Enum):
    WARMING_UP = "warming-up"  # in a loop that has not changed the weights yet
    TRAINING = "training"
    FINISHED = "finished"
    OUTSIDE = "outside"  # not in a loop that can save


@dataclass(frozen=True)
class Progress:
    position: Position
    stage: Stage

    def __str__(self) -> str:
        return f"{self.position[0]} {self.position[1]} {self.stage.value}"

    @classmethod
    def parse(cls, text: str) -> "Progress":
        point, batch, stage = text.split()
        return cls((int(point), int(batch)), Stage(stage))


class SaveDecision(enum.Enum):
    SAVE = enum.auto()
    NOTHING_TO_SAVE = enum.auto()
    FINISHED = enum.auto()
    IMPOSSIBLE = enum.auto()


class Agreement:
    """One rank's side. The caller serializes the calls."""

    def __init__(self) -> None:
        self.position: Position = (0, 0)
        self.stage = Stage.OUTSIDE
        # For each request, the highest offer, or None until all offers are in.
        self.requests: dict[SaveRequest, Position | None] = {}

    @property
    def must_wait(self) -> bool:
        return None in self.requests.values()

    def offer(self, request: SaveRequest) -> Progress:
        self.requests[request] = None
        return Progress(self.position, self.stage)

    def settle(self, request: SaveRequest, offers: Iterable[Progress] | None) -> SaveDecision:
        """`offers` is None if not every rank could make one. The decision is the same on all ranks."""
        ranked = sorted(offers or (), key=lambda offer: offer.position)
        self.forget([request])
        if not ranked or any(offer.stage is Stage.OUTSIDE for offer in ranked):
            return SaveDecision.IMPOSSIBLE
        highest = ranked[-1]
        if highest.stage is Stage.FINISHED:
            return SaveDecision.FINISHED
        if highest.stage is Stage.WARMING_UP and request.stop:
            return SaveDecision.NOTHING_TO_SAVE
        self.requests[request] = highest.position
        return SaveDecision.SAVE

    def advance(self, batch: int = 0) -> list[SaveRequest]:
        """Passes the next point, or that evaluation batch. Returns the requests that are due there."""
        point = self.position[0]
        self.position = position = (point, batch) if batch else (point + 1, 0)
        if not self.requests:
            return []
        return [request for request, after in self.requests.items() if after and after < position]

    def forget(self, requests: Iterable[SaveRequest]) -> None:
        for request in requests:
            self.requests.pop(request, None)
