"""The objects that the watches have seen. Only the main event loop may use this cache."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds import KINDS, path_of
from hyperpod_graceful.model.jobs import Job, JobKey, Namespace, read_namespace
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.pods import Pod

T = TypeVar("T")


class ClusterCache:
    def __init__(self, kube: Kube, read_seconds: float) -> None:
        self.jobs: dict[JobKey, Job] = {}
        self.namespaces: dict[str, Namespace] = {}
        self.limit_ranges: dict[str, dict[str, list[Json]]] = {}  # by namespace, then uid
        self.pods: dict[JobKey, dict[str, Pod]] = {}
        self.owners: dict[str, Job] = {}  # by pod uid, because a job is often gone before its pods
        self.marked_nodes: dict[str, str] = {}  # the health label of nodes to be replaced or rebooted
        self._sidecar_faults: dict[str, dict[str, str]] = {}  # causes by job uid, then pod uid
        self._kube, self._read_seconds = kube, read_seconds
        self._reads: dict[str, asyncio.Future[Json | None]] = {}
        self._threads = ThreadPoolExecutor(8)  # not shared, so that slow Events never delay admission

    def set_job(self, job: Job) -> Job | None:
        """Returns the job that had this name before."""
        before, self.jobs[job.key] = self.jobs.get(job.key), job
        if before is None or before.uid != job.uid:
            self.adopt(job)
        return before

    def adopt(self, job: Job) -> None:
        """Makes the job the owner of those of its pods that arrived before it did."""
        for pod in self.pods.get(job.key, {}).values():
            if not self.owners[pod.uid].uid and pod.may_belong_to(job):
                self.owners[pod.uid] = job
                self._note_sidecar_fault(pod)

    def owner(self, pod: Pod) -> Job:
        """The pod's job as it is now, or as it was if it is gone. It has no uid if we never saw it."""
        first, latest = self.owners[pod.uid], self.jobs.get(pod.job)
        return latest if latest and latest.uid == first.uid else first

    def remove_job(self, job: Job) -> None:
        self._sidecar_faults.pop(job.uid, None)
        if job.key in self.jobs and self.jobs[job.key].uid == job.uid:  # a newer job of the same name stays
            del self.jobs[job.key]

    def set_pod(self, pod: Pod) -> Pod | None:
        """Returns the pod as it was before."""
        pods = self.pods.setdefault(pod.job, {})
        before, pods[pod.uid] = pods.get(pod.uid), pod
        job = self.jobs.get(pod.job)
        self.owners.setdefault(pod.uid, job if job and pod.may_belong_to(job) else Job(*pod.job))
        self._note_sidecar_fault(pod)
        return before

    def remove_pod(self, pod: Pod) -> None:
        if self.owners.pop(pod.uid, None):
            del self.pods[pod.job][pod.uid]
            if not self.pods[pod.job]:
                del self.pods[pod.job]

    def injected_pods(self, job: Job) -> list[Pod]:
        """Without those that have ended for good."""
        pods = (pod for pod in self.pods.get(job.key, {}).values() if not pod.ended)
        return [pod for pod in pods if pod.injected and self.owners[pod.uid].uid == job.uid]

    def sidecar_cannot_start(self, job_uid: str) -> str | None:
        """The cause, if our containers have kept one of this job's pods from starting."""
        return next(iter(self._sidecar_faults.get(job_uid, {}).values()), None)

    def _note_sidecar_fault(self, pod: Pod) -> None:
        """A fault is kept after its pod has gone, so that the replacement runs as stock and can start."""
        job = self.jobs.get(pod.job)
        if not job or job.uid != self.owners[pod.uid].uid:
            return
        if pod.sidecar_fault and not pod.terminating_since:
            self._sidecar_faults.setdefault(job.uid, {})[pod.uid] = pod.sidecar_fault.cause
        elif pod.running:
            self._sidecar_faults.get(job.uid, {}).pop(pod.uid, None)

    def set_limit_range(self, namespace: str, uid: str, limits: list[Json] | None) -> None:
        ranges = {**self.limit_ranges.pop(namespace, {}), uid: limits}
        if kept := {key: value for key, value in ranges.items() if value}:
            self.limit_ranges[namespace] = kept

    async def job(self, key: JobKey, uid: str | None = None) -> Job | None:
        """A pod can arrive before its job's event, so a miss is followed by one short read."""
        if (job := self.jobs.get(key)) and uid in (None, job.uid):
            return job
        return await self._read(path_of(key), KINDS[key.kind].read_job)

    async def namespace(self, name: str) -> Namespace | None:
        return self.namespaces.get(name) or await self._read(f"/api/v1/namespaces/{name}", read_namespace)

    async def _read(self, path: str, read: Callable[[Json], T]) -> T | None:
        if path not in self._reads:  # a job's pods arrive together, and share one read
            loop = asyncio.get_running_loop()
            self._reads[path] = loop.run_in_executor(self._threads, self._kube.find, path, self._read_seconds)
            self._reads[path].add_done_callback(lambda _: self._forget(path))
        try:
            body = await asyncio.wait_for(asyncio.shield(self._reads[path]), self._read_seconds)
        except asyncio.TimeoutError:
            raise ApiError(0, "the API server did not answer in time") from None
        return read(body) if body and body.get("metadata", {}).get("uid") else None

    def _forget(self, path: str) -> None:
        self._reads.pop(path).exception()  # marks an error as seen, in case every waiter timed out
