"""The operator's calls to sidecars, and the peer notice built on them."""

import asyncio
import json
import logging
import time
import weakref
from collections.abc import Callable, Collection

import aiohttp

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch import protocol

log = logging.getLogger(__name__)

_CALL_SECONDS = 2
_TRIES = 3
_MOST_BYTES = 4096
_QUESTIONS_PER_JOB = 8  # when a whole job goes, the notices must not queue behind the questions


class SidecarClient:
    def __init__(self) -> None:
        # The time limits leave out the wait for a free connection.
        timeout = aiohttp.ClientTimeout(sock_connect=_CALL_SECONDS, sock_read=_CALL_SECONDS, total=20)
        connector = aiohttp.TCPConnector(limit=200, force_close=True)
        jar = aiohttp.DummyCookieJar()
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=jar)
        self._surveying = asyncio.Semaphore(20)
        self._sent: dict[tuple[str, str], float] = {}
        self._asking: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def close(self) -> None:
        await self._session.close()

    async def state(self, pod: Pod) -> Json | None:
        return await self._call(pod, "GET", protocol.STATE_ROUTE)

    async def survey(self, pod: Pod) -> Json | None:
        """The state, asked with no hurry: unreachable pods must not use up the notices' connections."""
        async with self._surveying:
            return await self.state(pod)

    async def pod_going(self, job: str, pod: Pod, at: float, pods: Callable[[], Collection[Pod]]) -> None:
        """Tells the job's pods, if this one's sidecar confirms that its workers were running."""
        async with self._asking.setdefault(job, asyncio.Semaphore(_QUESTIONS_PER_JOB)):
            state = await self.state(pod) or await self.state(pod)
        if state and isinstance(state.get("training"), str):
            await self.notify(job, state["training"], f"the termination of pod {pod.name}", at, pods)

    async def notify(
        self, job: str, attempt: str, why: str, at: float, pods: Callable[[], Collection[Pod]]
    ) -> None:
        """Once an attempt, however many of its pods go. The one that is going is told too: its workers
        may stop with the others' before its own SIGTERM has come."""
        now = time.time()
        if (
            now - self._sent.get((job, attempt), 0) < protocol.NOTICE_SECONDS
            or now - at > protocol.NOTICE_SECONDS
        ):
            return
        self._sent = {key: sent for key, sent in self._sent.items() if now - sent < protocol.NOTICE_SECONDS}
        if attempt != protocol.ANY_ATTEMPT:  # a job may be suspended again at any time
            self._sent[job, attempt] = now
        notice = {"v": protocol.VERSION, "attempt": attempt, "why": why, "at": at}
        waiting = [pod for pod in pods() if pod.address and pod.running]
        total = len(waiting)
        for attempts_left in reversed(range(_TRIES)):
            answers = await asyncio.gather(
                *(self._call(pod, "POST", protocol.NOTICE_ROUTE, notice) for pod in waiting)
            )
            waiting = [
                pod
                for pod, answer in zip(waiting, answers, strict=True)
                if not answer and not pod.terminating_since
            ]
            if not waiting or not attempts_left:
                break
            await asyncio.sleep(0.2)
        log.info(
            "peer notice", extra={"why": why, "attempt": attempt, "pods": total, "unreached": len(waiting)}
        )

    async def _call(self, pod: Pod, method: str, route: str, body: Json | None = None) -> Json | None:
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
