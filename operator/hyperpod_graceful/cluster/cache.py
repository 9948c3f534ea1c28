"""What the watches have seen. It belongs to the main event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.names import Json, job_path
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.model.settings import meant_for_us

JobKey = tuple[str, str]  # namespace and name
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Job:
    namespace: str
    name: str
    uid: str = ""
    annotations: Json | None = None
    size: int = 0
    suspended: bool = False
    finished: bool = False
    keeps_pods: bool = False  # its cleanPodPolicy does, given how it finished


@dataclass(frozen=True, slots=True)
class Namespace:
    labels: Json
    annotations: Json


def our_annotations(body: Json) -> Json:
    annotations = (body.get("metadata") or {}).get("annotations") or {}
    return {key: value for key, value in annotations.items() if meant_for_us(key)}


def read_job(body: Json) -> Job:
    metadata, spec = body["metadata"], body.get("spec") or {}
    policy = spec.get("runPolicy") or {}
    conditions = (body.get("status") or {}).get("conditions") or []
    true = {condition.get("type") for condition in conditions if condition.get("status") == "True"}
    cleans = policy.get("cleanPodPolicy") or "All"
    return Job(
        *(metadata["namespace"], metadata["name"], metadata["uid"], our_annotations(body)),
        size=sum(
            (group.get("maxReplicas") or group.get("replicas") or 1) + (group.get("spares") or 0)
            for group in spec.get("replicaSpecs") or []
        ),
        suspended=bool(policy.get("suspend")),
        finished=bool(true & {"Completed", "Complete", "Failed"}),
        keeps_pods=cleans == "None" or (cleans == "OnlyComplete" and "Failed" in true),
    )


def read_namespace(body: Json) -> Namespace:
    return Namespace(body["metadata"].get("labels") or {}, our_annotations(body))


class ClusterCache:
    def __init__(self, kube: Kube, read_seconds: float) -> None:
        self.jobs: dict[JobKey, Job] = {}
        self.namespaces: dict[str, Namespace] = {}
        self.limit_ranges: dict[str, dict[str, list[Json]]] = {}  # by namespace, then uid
        self.pods: dict[JobKey, dict[str, Pod]] = {}
        self._kube, self._read_seconds = kube, read_seconds
        self._reads: dict[str, asyncio.Future[Json | None]] = {}
        self._threads = ThreadPoolExecutor(8)  # of its own, so that slow Events never delay admission

    def set_limit_range(self, namespace: str, uid: str, limits: list[Json] | None) -> None:
        ranges = {**self.limit_ranges.pop(namespace, {}), uid: limits}
        if kept := {key: value for key, value in ranges.items() if value}:
            self.limit_ranges[namespace] = kept

    async def job(self, namespace: str, name: str) -> Job | None:
        """A pod can arrive before its job's event, so a miss is followed by one short read."""
        return self.jobs.get((namespace, name)) or await self._read(job_path(namespace, name), read_job)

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
        self._reads.pop(path).exception()  # its waiters may all have timed out
