"""The job link on node rank 0. It does no I/O itself: the listener moves each peer's bytes."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from .. import console, log
from ..core.hub import Hub
from ..protocol import codec
from ..protocol.peer_link import Greeting, JobState, PeerState
from .framing import LineReader
from .handshake import OTHER_RELEASE, Handshake, release
from .job import LONGEST_LINE, SILENT_SECONDS, TICK_SECONDS, JobLink

_LONGEST_GREETING = 1024


class PeerConnection:
    """`wake` is called, on any thread, when the peer is admitted or closed, or there is a line to send."""

    def __init__(self, secret: str, current_link: Callable[[], JobLink | None], wake: Callable[[], object]):
        self.wake, self._current_link = wake, current_link
        self.hub: HubLink | None = None  # The hub that has admitted the peer.
        self.node = 0
        self.closed = False
        self.sent: JobState | None = None
        self.heard_at = time.monotonic()
        self._lines = LineReader(_LONGEST_GREETING)
        self._handshake: Handshake | None = Handshake(
            secret, is_hub=True
        )  # Until the peer has proved itself.
        self._greetings = [self._handshake.greeting()]  # Those that are still to be sent.

    @property
    def admitted(self) -> bool:
        return self.hub is not None

    def receive(self, data: bytes) -> None:
        """A wrong proof, a line that is too long or no state, or another attempt closes the connection."""
        try:
            for line in self._lines.feed(data):
                if self.closed or not self._take(line):
                    self.close()
        except ValueError:
            log.ignored()
            self.close()

    def outgoing(self) -> Iterator[bytes]:
        """Only the latest state is sent, so a slow peer costs no memory and delays no other."""
        while self._greetings:
            yield codec.encode_line(self._greetings.pop(0))
        while self.hub and not self.closed and (latest := self.hub.latest)[0] is not self.sent:
            yield latest[1]
            self.sent = latest[0]

    def _take(self, line: bytes) -> bool:
        link = self.hub or self._current_link()
        if self._handshake is None:
            return isinstance(link, HubLink) and link.update(self, codec.decode(PeerState, line))
        theirs = codec.decode(Greeting, line)
        if not self._handshake.is_proven(theirs):
            log.debug("the job link has refused a connection that does not have the job's secret")
            return False
        if theirs.release != release():
            console.say(f"no job link to one pod, since {OTHER_RELEASE}; each of us drains alone")
            return False
        self._greetings.append(self._handshake.greeting(theirs))
        self._handshake, self._lines = None, LineReader(LONGEST_LINE)
        return True

    def close(self) -> None:
        self.closed = True
        if self.hub:
            self.hub.forget(self)
        self.wake()


class HubLink(JobLink):
    def __init__(self, nodes: int, state: PeerState, began: float, receive: Callable[[JobState], None]):
        super().__init__(state, began, receive)
        self._nodes, self._hub, self._lock = nodes, Hub(nodes, os.urandom(8).hex()), threading.RLock()
        self._peers: dict[int, PeerConnection] = {}
        self._notice_at: float | None = None
        self.latest = self._hub.state, codec.encode_line(self._hub.state)

    @property
    def down_for(self) -> float:
        return 0.0

    @property
    def flushed(self) -> bool:
        told = all(peer.sent is self._hub.state for peer in list(self._peers.values()))
        return self._sent == self._state and told

    def close(self) -> None:
        super().close()
        with self._lock:
            for peer in list(self._peers.values()):
                peer.close()

    def update(self, peer: PeerConnection, state: PeerState) -> bool:
        """Returns False if the state is refused. A newer connection from a node replaces its older one."""
        with self._changing() as hub:
            known = self._peers.get(state.node)
            may_join = not (peer.admitted or peer.closed or self._retired)
            if not (self._belongs(state) and (known is peer or may_join)):
                return False
            if known is not peer:
                self._peers[state.node], peer.node, peer.hub = peer, state.node, self
                peer.wake()
                if known:
                    known.close()
            peer.heard_at = time.monotonic()
            hub.update(state, self._clock())
            return True

    def forget(self, peer: PeerConnection) -> None:
        with self._changing() as hub:
            if self._peers.get(peer.node) is peer:
                del self._peers[peer.node]
                hub.disconnected(peer.node, self._clock())

    def _belongs(self, peer: PeerState) -> bool:
        own = self._state
        same_attempt = peer.attempt == own.attempt and peer.hub_id in (None, self._hub.state.hub_id)
        return same_attempt and 0 < peer.node < self._nodes

    def _run(self) -> None:
        delivered = self._hub.state
        while not self._closed:
            self._wake.wait(TICK_SECONDS if self._hub.waiting else None)
            self._wake.clear()
            state = self._state
            with self._changing() as hub:
                if state != self._sent:
                    hub.update(self._stamped(state), self._clock())
                self._drop_silent_peers()
                hub.tick(self._clock())
            self._sent = state
            if self._hub.state is not delivered:
                delivered = self._hub.state
                self._receive(delivered)

    def _drop_silent_peers(self) -> None:
        if self._hub.state.notice:  # The peers send heartbeats only from then on.
            self._notice_at = self._notice_at or time.monotonic()
            for peer in list(self._peers.values()):
                if time.monotonic() - max(peer.heard_at, self._notice_at) > SILENT_SECONDS:
                    peer.close()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Hub]:
        """Holds the hub's lock, and afterwards wakes whoever has to act on a change."""
        with self._lock:
            was_waiting = self._hub.waiting
            yield self._hub
            if self._hub.state is not self.latest[0]:
                self.latest = self._hub.state, codec.encode_line(self._hub.state)
                for peer in self._peers.values():
                    peer.wake()
                self._wake.set()
            elif self._hub.waiting and not was_waiting:
                self._wake.set()
