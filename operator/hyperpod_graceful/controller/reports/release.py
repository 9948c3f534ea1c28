"""Deletes a job that holds GPUs for nothing, if the cluster and the job have both asked for that."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from hyperpod_graceful.cluster import metrics
from hyperpod_graceful.cluster.events import Events, on_job
from hyperpod_graceful.cluster.report_store import ReportStore
from hyperpod_graceful.controller.reports.update import Observation
from hyperpod_graceful.kinds import KINDS, path_of
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.jobs import Job, Namespace, read_namespace
from hyperpod_graceful.model.names import PREFIX
from hyperpod_graceful.model.pods import Pod, read_pod
from hyperpod_graceful.model.settings import resolve
from hyperpod_graceful.model.values import seconds_text
from hyperpod_graceful_patch.log import debug


@dataclass(frozen=True)
class IdleGpus:
    why: str
    gpus: int
    certain: bool  # false while a crash-looping container is making another try, which may work


def idleness(job: Job, pods: Sequence[Pod], busy: bool) -> IdleGpus | None:
    """Whether the job holds GPUs for nothing. `busy` means that a pod says that it trains or drains."""
    gpus = sum(pod.holds_gpus for pod in pods)
    if not gpus or busy or any(pod.terminating_since for pod in pods):
        return None
    if job.finished:
        return IdleGpus("has finished", gpus, True)
    looping = [pod for pod in pods if pod.crash_looping]
    never_started = any(pod.pulling and not pod.endings for pod in pods)  # queued, or pulling its image
    # Other controllers call a job running as soon as its containers are, so only an agent's word counts.
    has_agent = KINDS[job.kind].has_agent
    if job.suspended or (job.running and has_agent) or never_started or not looping:
        return None
    certain = not all(pod.running for pod in looping) and not any(pod.pulling for pod in pods)
    return IdleGpus(f"crash-loops before {'its agent' if has_agent else 'training'} starts", gpus, certain)


def is_due(idle: IdleGpus | None, seconds: float, release_after: float | None) -> bool:
    return bool(idle and idle.certain and release_after and seconds >= release_after)


class Releaser:
    """The time is counted in this process alone, so a restart or a new writer can only delay a deletion."""

    def __init__(self, config: Config, store: ReportStore, events: Events) -> None:
        self._config, self._store, self._events = config, store, events
        self._warned: tuple[str, float] | None = None  # why the job is idle, and since when we have said so

    def reset(self) -> None:
        self._warned = None

    async def step(
        self, seen: Observation, namespace: Namespace, record: Callable[[str | None], Awaitable[bool]]
    ) -> None:
        """`record` stores the report with the reason for the deletion, and says whether it could."""
        job, subject = seen.job, on_job(seen.job)
        busy, after = bool(seen.states & {"running", "draining"}), self._release_after(seen.job, namespace)
        idle = idleness(job, seen.pods, busy) if after and not seen.gone else None
        debug("job %s/%s: release after %s, idle: %s", job.namespace, job.name, after, idle)
        if not (idle and after):
            self._warned = None
        elif not self._config.release:
            message = f"{PREFIX}release-after does nothing, because the chart's release.enabled is off"
            self._events.warn(subject, "ReleaseBlocked", message)
        elif not self._warned or self._warned[0] != idle.why:
            self._warned = None
            message = (
                f"the job {idle.why} and holds {idle.gpus} GPUs, so it will be deleted in "
                f"{seconds_text(after)}s. To keep it, set {PREFIX}release-after to off"
            )
            if await self._events.post(subject, "ReleaseScheduled", message, f"{idle.why} {seen.now // 600}"):
                self._warned = idle.why, time.monotonic()
        elif is_due(idle, seconds := time.monotonic() - self._warned[1], after):
            await self._release(job, idle, seconds, record)

    async def _release(
        self, job: Job, idle: IdleGpus, seconds: float, record: Callable[[str | None], Awaitable[bool]]
    ) -> None:
        if not (version := await self._store.call(lambda: self._confirm(job, idle, seconds))):
            return
        why = f"the job {idle.why}, and held {idle.gpus} GPUs for {seconds:.0f}s"
        deleted = False
        try:
            if not await record(why):
                message = f"{why}, but is not deleted, because its JobReport cannot be written"
                self._events.warn(on_job(job), "ReleaseBlocked", message, "report")
                return
            # The resourceVersion makes the deletion fail if the job has changed since we read it.
            kube, path = self._store.kube, path_of(job.key)
            await self._store.call(lambda: kube.delete(path, uid=job.uid, resourceVersion=version))
            deleted, self._warned = True, None
        finally:
            if not deleted:
                await record(None)
        metrics.released_jobs.labels(job.namespace).inc()
        self._events.warn(on_job(job), "JobReleased", f"deleted, as {PREFIX}release-after asks: {why}")

    def _confirm(self, job: Job, idle: IdleGpus, seconds: float) -> str | None:
        """The job's version, if the decision also holds for what the API server has now: watches can lag."""
        kube, base = self._store.kube, f"/api/v1/namespaces/{job.namespace}"
        body = kube.find(path_of(job.key))
        if not body or body["metadata"]["uid"] != job.uid or body["metadata"].get("deletionTimestamp"):
            return None
        kind = KINDS[job.kind]
        listed = kube.get(f"{base}/pods", 60, labelSelector=kind.pod_selector(job.name))["items"]
        pods = [read_pod(pod, job.key) for pod in listed]
        fresh = idleness(kind.read_job(body), [pod for pod in pods if not pod.ended], busy=False)
        after = self._release_after(kind.read_job(body), read_namespace(kube.get(base)))
        version: str = body["metadata"]["resourceVersion"]
        return version if fresh and fresh.why == idle.why and is_due(fresh, seconds, after) else None

    def _release_after(self, job: Job, namespace: Namespace) -> float | None:
        return resolve(job.layers(namespace).values(), self._config.defaults)[0].release_after
