"""The job link's listener: a route on the agent's own port, which runs on the event loop of its server."""

import asyncio
import contextlib
import resource
from collections.abc import Awaitable, Callable
from typing import Any

from ...links.job_hub import PeerConnection
from ...supervisor.peers import Peers

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

_GREETING_SECONDS = 5.0
_SPARE_DESCRIPTORS = 256  # The agent's API and its workers' logs must never run short.


class LinkRoute:
    def __init__(self, peers: Peers) -> None:
        self._peers, self._open = peers, 0

    async def __call__(self, receive: Receive, send: Send) -> None:
        if self._open >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS:
            await send(_head(503))
        else:
            await self._serve(receive, send)
        await send({"type": "http.response.body", "body": b""})

    async def _serve(self, receive: Receive, send: Send) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(woken.set)

        peer = self._peers.accept(wake)
        reader = asyncio.create_task(_read(receive, peer))
        self._open += 1
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(woken.wait(), _GREETING_SECONDS)
            admitted = peer.admitted
            await send(_head(200 if admitted else 409))
            while admitted and not peer.closed:
                for line in peer.outgoing():
                    await send({"type": "http.response.body", "body": line, "more_body": True})
                await woken.wait()
                woken.clear()
        finally:
            self._open -= 1
            reader.cancel()
            peer.close()


async def _read(receive: Receive, peer: PeerConnection) -> None:
    while not peer.closed:
        event = await receive()
        peer.receive(event.get("body", b""))
        if not event.get("more_body"):
            peer.close()


def _head(status: int) -> Event:
    return {"type": "http.response.start", "status": status, "headers": [(b"connection", b"close")]}
