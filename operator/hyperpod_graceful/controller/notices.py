"""Tells a job's pods that their attempt cannot complete."""

import asyncio
import logging
import time
import weakref

from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.controller.decisions import Notify
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.fields import count
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.log import debug
from hyperpod_graceful_patch.protocol.sidecar_link import ANY_ATTEMPT, NOTICE_SECONDS, Notice

log = logging.getLogger(__name__)

_RETRY_SECONDS = (0.2, 0.2, 0.5, 1, 2, 4, 8, 8)  # Together they outlast a restart of the sidecar.
_QUESTIONS_PER_JOB = 8  # when a whole job is deleted, the notices must not queue behind the questions


class Notices:
    def __init__(self, cache: ClusterCache, sidecars: SidecarClient) -> None:
        self._cache, self._sidecars = cache, sidecars
        self._sent: dict[tuple[str, str], float] = {}  # by the uid of a pod that was told, and the attempt
        self._asking: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def send(self, job: Job, notify: Notify) -> None:
        """Sends one notice per attempt, however many of its pods terminate. The terminating pod is told
        too, because its workers may stop with the others' before its own SIGTERM has come."""
        attempt = notify.attempt or await self._ask(job, notify.pod)
        now, source = time.time(), notify.pod
        if not attempt or now - notify.at > NOTICE_SECONDS:
            debug("no notice of %s: it is too late, or the pod did not train", notify.why)
            return
        if attempt == ANY_ATTEMPT:
            pods = [source] if source else self._cache.injected_pods(job)
        elif source and now - self._sent.get((source.uid, attempt), 0) > NOTICE_SECONDS:
            # A resumed job uses its attempts' keys again, so skip pods created after this pod's deletion.
            newest = source.terminating_since or float("inf")
            pods = [pod for pod in self._cache.injected_pods(job) if pod.created <= newest]
            if not _spans(job, attempt, len({source.uid, *(pod.uid for pod in pods if pod.running)})):
                debug("no notice of %s: attempt %s is not that of all the pods", notify.why, attempt)
                return
            self._sent = {key: sent for key, sent in self._sent.items() if now - sent < NOTICE_SECONDS}
            self._sent.update({(pod.uid, attempt): now for pod in (source, *pods)})
        else:
            return
        pods = [pod for pod in pods if pod.address and pod.running]
        notice = Notice(attempt=attempt, why=notify.why, at=notify.at, age=now - notify.at)
        if reached := await asyncio.gather(*(self._deliver(pod, notice) for pod in pods)):
            counts = {"pods": len(pods), "unreached": reached.count(False)}
            log.info("peer notice", extra={"why": notify.why, "attempt": attempt, **counts})

    async def _ask(self, job: Job, pod: Pod | None) -> str | None:
        async with self._asking.setdefault(job.uid, asyncio.Semaphore(_QUESTIONS_PER_JOB)):
            state = pod and (await self._sidecars.state(pod) or await self._sidecars.state(pod))
        return state.training if state else None

    async def _deliver(self, pod: Pod, notice: Notice) -> bool:
        for pause in _RETRY_SECONDS:
            if await self._sidecars.notify(pod, notice):
                return True
            await asyncio.sleep(pause)
            latest = self._cache.pods.get(pod.job, {}).get(pod.uid)
            if not (latest and latest.running) or time.time() - notice.at > NOTICE_SECONDS:
                break
        return False


def _spans(job: Job, attempt: str, pods: int) -> bool:
    """Whether the attempt has that many pods. With no agent, a job may be a sweep of separate trainings
    whose attempts have equal keys. Only the job link knows which pods train together, so we send nothing."""
    return KINDS[job.kind].has_agent or (count(attempt.rpartition("/")[2]) or 0) >= pods
