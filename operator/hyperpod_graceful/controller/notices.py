"""Tells a job's pods that their attempt cannot complete."""

import asyncio
import logging
import time
import weakref

from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.controller.decisions import Notify
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.protocol import ANY_ATTEMPT, NOTICE_ROUTE, NOTICE_SECONDS, VERSION

log = logging.getLogger(__name__)

_TRIES = 3
_QUESTIONS_PER_JOB = 8  # when a whole job is deleted, the notices must not queue behind the questions


class Notices:
    def __init__(self, cache: ClusterCache, sidecars: SidecarClient) -> None:
        self._cache, self._sidecars = cache, sidecars
        self._sent: dict[tuple[str, str, str, str], float] = {}
        self._asking: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def send(self, job: Job, notify: Notify) -> None:
        """Sends one notice an attempt, however many of its pods terminate. The terminating pod is told
        too, because its workers may stop with the others' before its own SIGTERM has come."""
        attempt = notify.attempt if isinstance(notify.attempt, str) else await self._ask(job, notify.attempt)
        now = time.time()
        self._sent = {key: sent for key, sent in self._sent.items() if now - sent < NOTICE_SECONDS}
        key = (job.namespace, job.name, job.uid, str(attempt))
        if not isinstance(attempt, str) or key in self._sent or now - notify.at > NOTICE_SECONDS:
            return
        if attempt != ANY_ATTEMPT:  # a job may be suspended again at any time
            self._sent[key] = now
        notice = {"v": VERSION, "attempt": attempt, "why": notify.why, "at": notify.at}
        pods = [pod for pod in self._cache.injected_pods(job) if pod.address and pod.running]
        unreached = sum(await asyncio.gather(*(self._misses(pod, notice) for pod in pods)))
        fields = {"why": notify.why, "attempt": attempt, "pods": len(pods), "unreached": unreached}
        log.info("peer notice", extra=fields)

    async def _ask(self, job: Job, pod: Pod) -> object:
        async with self._asking.setdefault(job.uid, asyncio.Semaphore(_QUESTIONS_PER_JOB)):
            state = await self._sidecars.state(pod) or await self._sidecars.state(pod)
        return state and state.get("training")

    async def _misses(self, pod: Pod, notice: dict[str, object]) -> bool:
        for _ in range(_TRIES):
            if await self._sidecars.call(pod, "POST", NOTICE_ROUTE, notice) or pod.terminating_since:
                return False
            await asyncio.sleep(0.2)
        return True
