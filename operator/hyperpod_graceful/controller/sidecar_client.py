"""The operator's calls to sidecars."""

import asyncio
import time
from dataclasses import replace
from typing import TypeVar

import aiohttp

from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.log import debug, suppress
from hyperpod_graceful_patch.protocol import codec, sidecar_link
from hyperpod_graceful_patch.protocol.records import PodReport
from hyperpod_graceful_patch.protocol.sidecar_link import Delivery, Notice, SaveNow, SidecarState

T = TypeVar("T")

_CALL_SECONDS = 2
_MOST_BYTES = 4096


class SidecarClient:
    def __init__(self) -> None:
        # The time limits leave out the wait for a free connection.
        timeout = aiohttp.ClientTimeout(sock_connect=_CALL_SECONDS, sock_read=_CALL_SECONDS, total=20)
        connector = aiohttp.TCPConnector(limit=200, force_close=True)
        jar = aiohttp.DummyCookieJar()
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=jar)
        # Routine questions to unreachable pods must not use up the connections that notices need.
        self._surveys, self._reports = asyncio.Semaphore(20), asyncio.Semaphore(50)

    async def close(self) -> None:
        await self._session.close()

    async def state(self, pod: Pod) -> SidecarState | None:
        return await self._call(pod, sidecar_link.STATE_ROUTE, SidecarState)

    async def survey(self, pod: Pod) -> SidecarState | None:
        """Asks for the state with low priority, so that notices always find a free connection."""
        async with self._surveys:
            return await self.state(pod)

    async def report(self, pod: Pod) -> PodReport | None:
        async with self._reports:
            return await self._call(pod, sidecar_link.REPORT_ROUTE, PodReport)

    async def save_now(self, pod: Pod, request: SaveNow) -> bool:
        delivery = await self._call(pod, sidecar_link.SAVE_ROUTE, Delivery, request)
        return bool(delivery and delivery.delivered)

    async def notify(self, pod: Pod, notice: Notice) -> bool:
        """Returns whether the patch in that pod got the notice."""
        aged = replace(notice, age=max(0.0, time.time() - notice.at))
        delivery = await self._call(pod, sidecar_link.NOTICE_ROUTE, Delivery, aged)
        return bool(delivery and delivery.delivered)

    async def _call(self, pod: Pod, route: str, kind: type[T], message: object = None) -> T | None:
        """Anything may be listening at the pod's address, so little is read and no redirect is followed."""
        if pod.address is None:
            return None
        most = sidecar_link.MOST_REPORT_BYTES if kind is PodReport else _MOST_BYTES
        with suppress(aiohttp.ClientError, asyncio.TimeoutError, EOFError, ValueError):
            async with self._session.request(
                "POST" if message else "GET",
                pod.address.url + route,
                json=codec.to_json(message) if message else None,
                headers={"Authorization": f"Bearer {pod.address.token}"},
                allow_redirects=False,
            ) as response:
                length = response.content_length or 0
                if response.status == 200 and 0 < length <= most:
                    return codec.decode(kind, await response.content.readexactly(length))
                debug("pod %s answered %s with %s and %s bytes", pod.name, route, response.status, length)
        return None
