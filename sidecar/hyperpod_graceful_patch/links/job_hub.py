"""The job link on node rank 0. The peers' requests run on the event loop of the agent's own server."""

import asyncio
import contextlib
import resource
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from .. import codec
from ..core.hub import Hub
from ..protocol import JobState, PeerState
from .job import LONGEST_LINE, SILENT_SECONDS, TICK_SECONDS, JobLink

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

_GREETING_SECONDS = 5.0  # a peer can get its /start before this agent does
_SPARE_DESCRIPTORS = 256  # the agent's API and its workers' logs must never run short


class _Peer:
    __slots__ = ("changed", "heard_at", "sent")

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.sent: JobState | None = None
        self.heard_at = time.monotonic()


class HubLink(JobLink):
    def __init__(self, nodes: int, state: PeerState, began: float, receive: Callable[[JobState], None]):
        super().__init__(state, began, receive)
        self._nodes, self._hub, self._lock = nodes, Hub(nodes), threading.Lock()
        self._peers: dict[int, _Peer] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._announced, self._line = self._hub.state, codec.encode_line(self._hub.state)
        self._notice_at: float | None = None

    @property
    def down_for(self) -> float:
        return 0.0

    @property
    def flushed(self) -> bool:
        told = all(peer.sent is self._hub.state for peer in list(self._peers.values()))
        return self._sent == self._state and told

    def close(self) -> None:
        super().close()
        self._wake_peers()

    def admits(self, peer: PeerState) -> bool:
        own = self._state
        same_run = not (peer.run and own.run) or peer.run == own.run
        return same_run and peer.attempt == own.attempt and 0 < peer.node < self._nodes and not self._closed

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
        if self._hub.state.notice:  # from then on the peers send heartbeats
            self._notice_at = self._notice_at or time.monotonic()
            for node, peer in list(self._peers.items()):
                if time.monotonic() - max(peer.heard_at, self._notice_at) > SILENT_SECONDS:
                    self._forget(node, peer)

    @contextlib.contextmanager
    def _changing(self) -> Any:
        with self._lock:
            was_waiting = self._hub.waiting
            yield self._hub
            if self._hub.state is not self._announced:
                self._announced, self._line = self._hub.state, codec.encode_line(self._hub.state)
                self._wake_peers()
                self._wake.set()
            elif self._hub.waiting and not was_waiting:
                self._wake.set()

    def _wake_peers(self) -> None:
        def wake() -> None:
            for peer in list(self._peers.values()):
                peer.changed.set()

        if self._loop:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(wake)

    def _forget(self, node: int, peer: _Peer) -> None:
        if self._peers.get(node) is peer:
            del self._peers[node]
            self._hub.disconnected(node, self._clock())

    async def serve(self, first: PeerState, states: AsyncIterator[PeerState], send: Send) -> None:
        """One peer's connection. A newer one from the same node replaces it."""
        self._loop, node, peer = asyncio.get_running_loop(), first.node, _Peer()
        with self._changing() as hub:
            older, self._peers[node] = self._peers.get(node), peer
            hub.update(first, self._clock())
        if older:
            older.changed.set()
        reader = asyncio.create_task(self._read(node, peer, states))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": [(b"connection", b"close")]})
            # Only the latest state is sent, so a slow peer costs no memory and delays no other.
            while self._peers.get(node) is peer and not self._closed:
                with self._lock:
                    state, line = self._announced, self._line
                if state is not peer.sent:
                    await send({"type": "http.response.body", "body": line, "more_body": True})
                    peer.sent = state
                await peer.changed.wait()
                peer.changed.clear()
            await send({"type": "http.response.body", "body": b""})
        finally:
            reader.cancel()

    async def _read(self, node: int, peer: _Peer, states: AsyncIterator[PeerState]) -> None:
        async for state in states:
            if state.node != node or not self.admits(state) or self._peers.get(node) is not peer:
                break
            peer.heard_at = time.monotonic()
            with self._changing() as hub:
                hub.update(state, self._clock())
        with self._changing():
            self._forget(node, peer)
        peer.changed.set()


class LinkEndpoint:
    """Answers the link's route on every agent. `current` gives the link of the attempt under way."""

    def __init__(self, current: Callable[[], JobLink | None], stopping: Callable[[], bool]) -> None:
        self._current, self._stopping = current, stopping
        self._open = 0

    async def __call__(self, receive: Receive, send: Send) -> None:
        self._open += 1
        try:
            full = self._open > resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
            if full or not await self._serve(receive, send):
                headers = [(b"content-length", b"0"), (b"connection", b"close")]
                await send(
                    {"type": "http.response.start", "status": 503 if full else 409, "headers": headers}
                )
                await send({"type": "http.response.body", "body": b""})
        finally:
            self._open -= 1

    async def _serve(self, receive: Receive, send: Send) -> bool:
        deadline, states = time.monotonic() + _GREETING_SECONDS, _states(receive)
        try:
            first = await asyncio.wait_for(anext(states), _GREETING_SECONDS)
        except (StopAsyncIteration, asyncio.TimeoutError):
            return False
        while not (isinstance(link := self._current(), HubLink) and link.admits(first)):
            if time.monotonic() > deadline or self._stopping():
                return False
            await asyncio.sleep(TICK_SECONDS / 2)
        await link.serve(first, states, send)
        return True


async def _states(receive: Receive) -> AsyncIterator[PeerState]:
    """Ends with the connection, or at the first line that is too long or is no state."""
    unread = b""
    while len(unread) <= LONGEST_LINE:
        event = await receive()
        *lines, unread = (unread + event.get("body", b"")).split(b"\n")
        for line in lines:
            try:
                yield codec.decode(PeerState, line)
            except ValueError:
                return
        if not event.get("more_body"):
            return
