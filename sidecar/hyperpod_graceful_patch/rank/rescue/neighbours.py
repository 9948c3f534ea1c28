"""A rank's own notes, their copy on its neighbour, and the copies that it keeps for others."""

import threading
import time

from ... import log
from . import calls
from .notes import Changes, History, Point

NOTES = "notes"  # begins a neighbour's call
SEND_SECONDS = 10.0
_READ_EVERY = 0.02  # seconds. A thread that woke for each note would take the GIL from training.


class Histories:
    def __init__(self, rank: int) -> None:
        self._rank, self._by_rank = rank, {rank: History()}
        self._kept: dict[int, calls.Channel] = {}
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
            self.hang_up()

    def hang_up(self) -> None:
        if self._neighbour:
            self._neighbour.socket.close()
        self._neighbour = None

    def keep_for(self, rank: int, channel: calls.Channel) -> None:
        """Raises OSError once that rank has gone."""
        with self._lock:
            self._by_rank[rank], self._kept[rank] = History(), channel
        try:
            while True:
                with self._lock:
                    is_flowing = self._take(rank)
                if is_flowing:  # The sender waits for room.
                    channel.is_readable(_READ_EVERY)
                else:
                    time.sleep(_READ_EVERY)
        finally:
            with self._lock:
                del self._kept[rank]

    def copy(self) -> dict[int, History]:
        with self._lock:
            for rank, channel in self._kept.items():
                with log.suppress(OSError):
                    while channel.is_readable(0):
                        self._take(rank)
            return {rank: each.copy() for rank, each in self._by_rank.items()}

    def _take(self, rank: int) -> bool:
        messages, has_more = self._kept[rank].arrived()
        for update, mark, changes in messages:
            self._by_rank[rank].add(Point(update, mark), changes)
        return has_more
