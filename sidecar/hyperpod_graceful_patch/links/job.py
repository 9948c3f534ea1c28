"""The job link: a star, in which every pod of an attempt (a spoke) connects to node rank 0 (the hub).

After a handshake, each connection stays open and carries lines of JSON both ways.
Callers never wait for it: they publish a state, and the link's own thread sends the latest one.
"""

import abc
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from .. import console
from ..core.hub import LOST_SECONDS, NAMED_SECONDS
from ..protocol.peer_link import JobState, PeerState
from ..protocol.rank_link import Loss

LONGEST_LINE = 512 * 1024
TICK_SECONDS = 0.1
# Heartbeats are empty lines. An idle link has them only in a drain, or with `checkpoint-on-failure`.
HEARTBEAT, HEARTBEAT_SECONDS = b"\n", 1.0
SUSPECT_SECONDS = 5.0  # With no heartbeat for this long, a rank is asked to call that node.
SILENT_SECONDS = 10.0  # In a drain, with none for this long, the peer's node is gone.


class JobLink(abc.ABC):
    """`receive` gets each new JobState, on a thread of the link's."""

    def __init__(self, state: PeerState, began: float, receive: Callable[[JobState], None]) -> None:
        # Whether the nodes that have not joined yet are known to be on their way.
        self.awaits_newcomers: Callable[[], bool] = lambda: False
        self.always_beats = False
        self._state, self._began = state, began
        self._receive = console.surviving("handling news from the other pods")(receive)
        self._sent: PeerState | None = None
        self._wake = threading.Event()
        self._retired = self._closed = False

    def open(self) -> None:
        self._wake.set()
        console.start_thread("keeping the job link", self._run)

    def publish(self, state: PeerState) -> None:
        if state != self._state:
            self._state = state
            self._wake.set()

    def retire(self) -> None:
        """Keeps the connections that there are, but makes no more: a new one could be of the next attempt."""
        self._retired = True

    def close(self) -> None:
        self._retired = self._closed = True
        self._wake.set()

    @property
    @abc.abstractmethod
    def down_for(self) -> float:
        """Seconds for which the hub has been out of reach."""

    @property
    @abc.abstractmethod
    def flushed(self) -> bool:
        """Whether all that can be sent has been."""

    @property
    def lost_seconds(self) -> float:
        """How long a link may be down in a drain."""
        return NAMED_SECONDS if self.always_beats else LOST_SECONDS

    @abc.abstractmethod
    def suspect(self) -> Loss | None:
        """A node at the other end that may be lost. It needs `always_beats`."""

    @abc.abstractmethod
    def _run(self) -> None: ...

    def _clock(self) -> float:
        return time.monotonic() - self._began

    def _stamped(self, state: PeerState) -> PeerState:
        return replace(state, clock=self._clock())
