"""The operator's calls to sidecars."""

import asyncio
import json

import aiohttp

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch import protocol

_CALL_SECONDS = 2
_MOST_BYTES = 4096


class SidecarClient:
    def __init__(self) -> None:
        # The time limits leave out the wait for a free connection.
        timeout = aiohttp.ClientTimeout(sock_connect=_CALL_SECONDS, sock_read=_CALL_SECONDS, total=20)
        connector = aiohttp.TCPConnector(limit=200, force_close=True)
        jar = aiohttp.DummyCookieJar()
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=jar)
        self._surveying = asyncio.Semaphore(20)

    async def close(self) -> None:
        await self._session.close()

    async def state(self, pod: Pod) -> Json | None:
        return await self.call(pod, "GET", protocol.STATE_ROUTE)

    async def survey(self, pod: Pod) -> Json | None:
        """The state, asked with no hurry: unreachable pods must not use up the notices' connections."""
        async with self._surveying:
            return await self.state(pod)

    async def call(self, pod: Pod, method: str, route: str, body: Json | None = None) -> Json | None:
        """None if no sidecar answered. Anything may be listening there, so little is read or followed."""
        if pod.address is None:
            return None
        headers = {"Authorization": f"Bearer {pod.address.token}"}
        try:
            request = self._session.request(
                method, pod.address.url + route, json=body, headers=headers, allow_redirects=False
            )
            async with request as response:
                if response.status != 200 or not 0 < (response.content_length or 0) <= _MOST_BYTES:
                    return None
                answer = json.loads(await response.content.readexactly(response.content_length or 0))
        except (aiohttp.ClientError, asyncio.TimeoutError, EOFError, ValueError, RecursionError):
            return None
        return answer if isinstance(answer, dict) else None
