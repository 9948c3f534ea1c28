"""A rank's own notes, their copy on its neighbour, and the copies that it keeps for others."""

import threading

from ... import log
from . import calls
from .notes import Changes, History, Point

NOTES = "notes"  # begins a neighbour's call
SEND_SECONDS = 10.0


class Histories:
    def __init__(self, rank: int) -> None:
        self._rank, self._by_rank = rank, {rank: History()}
        self._lock = threading.Lock()
        self._neighbour: calls.Channel | None = None

    def call_neighbour(self, switchboard: calls.Switchboard) -> str | None:
        """Returns why there is no copy, if there is none."""
        rank = calls.neighbour(switchboard.roster, self._rank)
        try:
            self._neighbour = switchboard.call(rank, SEND_SECONDS)
            self._neighbour.send((NOTES, self._rank))
        except OSError as error:
            log.ignored()
            return f"rank {self._rank} cannot reach rank {rank} ({error})"
        return None

    def add(self, point: Point, changes: Changes) -> None:
        """It takes no lock, since the training thread may be parked at any line."""
        self._by_rank[self._rank].add(point, changes)
        try:
            if self._neighbour:
                self._neighbour.send((*point, changes))
        except OSError:  # The neighbour may be the rank that is lost, so the notes go on without it.
            log.ignored()
            self._neighbour = None

    def keep_for(self, rank: int, channel: calls.Channel) -> None:
        """Raises OSError once that rank has gone."""
        with self._lock:
            history = self._by_rank.setdefault(rank, History())
        while True:
            update, mark, changes = channel.receive(None)
            with self._lock:
                history.add(Point(update, mark), changes)

    def copy(self) -> dict[int, History]:
        with self._lock:
            return {rank: each.copy() for rank, each in self._by_rank.items()}
