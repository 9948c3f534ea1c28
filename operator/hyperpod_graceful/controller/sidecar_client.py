"""The operator's calls to sidecars."""

import asyncio
import contextlib
import time
from dataclasses import replace
from email.utils import parsedate_to_datetime
from typing import TypeVar

import aiohttp

from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.protocol import codec, sidecar_link
from hyperpod_graceful_patch.protocol.records import PodReport
from hyperpod_graceful_patch.protocol.sidecar_link import Delivery, Notice, SaveNow, SidecarState

T = TypeVar("T")

_CALL_SECONDS = 2
_MOST_BYTES = 4096
_SKEW_SECONDS = 2.0  # a Date header shows no smaller difference between clocks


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
        return (await self._call(pod, sidecar_link.STATE_ROUTE, SidecarState))[0]

    async def survey(self, pod: Pod) -> SidecarState | None:
        """Asks for the state with low priority, so that notices always find a free connection."""
        async with self._surveys:
            return await self.state(pod)

    async def report(self, pod: Pod) -> PodReport | None:
        async with self._reports:
            report, lead = await self._call(pod, sidecar_link.REPORT_ROUTE, PodReport)
            if report is None and lead is not None and (state := await self.state(pod)):
                return PodReport(state.state)  # a sidecar of version 0.1 knows no more
            return report

    async def save_now(self, pod: Pod, request: SaveNow) -> bool:
        delivery, _ = await self._call(pod, sidecar_link.SAVE_ROUTE, Delivery, request)
        return bool(delivery and delivery.delivered)

    async def notify(self, pod: Pod, notice: Notice) -> bool:
        """Whether the pod's agent got it. An agent of version 0.1 ignores `age` and checks `at` against
        its own clock, so a pod whose clock differs gets the notice again with `at` by that clock."""
        aged = replace(notice, age=max(0.0, time.time() - notice.at))
        delivery, lead = await self._call(pod, sidecar_link.NOTICE_ROUTE, Delivery, aged)
        if delivery and lead and abs(lead) > _SKEW_SECONDS:
            corrected = replace(aged, at=notice.at + lead)
            delivery, _ = await self._call(pod, sidecar_link.NOTICE_ROUTE, Delivery, corrected)
        return bool(delivery and delivery.delivered)

    async def _call(
        self, pod: Pod, route: str, kind: type[T], message: object = None
    ) -> tuple[T | None, float | None]:
        """The answer, and by how much the pod's clock is ahead of ours, which is None if nothing answered.
        Anything may be listening at the pod's address, so little is read and no redirect is followed."""
        answer, lead = None, None
        if pod.address is None:
            return answer, lead
        most = sidecar_link.MOST_REPORT_BYTES if kind is PodReport else _MOST_BYTES
        with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, EOFError, ValueError):
            async with self._session.request(
                "POST" if message else "GET",
                pod.address.url + route,
                json=codec.to_json(message) if message else None,
                headers={"Authorization": f"Bearer {pod.address.token}"},
                allow_redirects=False,
            ) as response:
                lead, length = _clock_lead(response.headers.get("Date")), response.content_length or 0
                if response.status == 200 and 0 < length <= most:
                    answer = codec.decode(kind, await response.content.readexactly(length))
        return answer, lead


def _clock_lead(date: str | None) -> float:
    try:
        # uvicorn rounds the time down, and refreshes the header once a second.
        return parsedate_to_datetime(date or "").timestamp() + 1 - time.time()
    except (ValueError, OverflowError):
        return 0.0
