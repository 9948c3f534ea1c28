"""What the operator does about the changes that it sees. It writes nothing but Events."""

import asyncio
import time
from dataclasses import dataclass

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.cache import ClusterCache, Job
from hyperpod_graceful.cluster.events import Events, on_job, on_pod
from hyperpod_graceful.controller.recorder import Recorder
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.endings import UNKNOWN, Ending
from hyperpod_graceful.model.names import NAME, SIDECAR, Json
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.webhook.admission import Admission
from hyperpod_graceful_patch import protocol

_ROUND_SECONDS = 2.0
_CLEANUP_SECONDS = 60.0  # for AWS's operator to delete a finished job's pods
_STALE_SECONDS = 1800.0  # an older ending's Event may have expired, and must not be made again


@dataclass(slots=True)
class _Followed:
    """An injected pod."""

    job: Job  # kept here, as the job is often gone before its pods
    ask_at: float | None = 0.0  # when to ask its sidecar whether the agent has the patch
    asked: int = 0


class Controller:
    def __init__(
        self,
        config: Config,
        cache: ClusterCache,
        admission: Admission,
        events: Events,
        sidecars: SidecarClient,
    ) -> None:
        self._config, self._cache, self._admission = config, cache, admission
        self._events, self._sidecars, self._recorder = events, sidecars, Recorder(events)
        self._followed: dict[str, _Followed] = {}
        self._finished_since: dict[str, float] = {}

    def job_changed(self, job: Job, deleted: bool) -> None:
        key = (job.namespace, job.name)
        before = self._cache.jobs.get(key)
        if deleted:
            if before and before.uid == job.uid:  # not a newer job of the same name
                del self._cache.jobs[key]
            return
        self._cache.jobs[key] = job
        for pod in self._cache.pods.get(key, {}).values() if before is None else ():
            if (followed := self._followed.get(pod.uid)) and not followed.job.uid:
                followed.job = job  # the pod's event came first
        if job.suspended and before and not before.suspended:
            self._notify(job, protocol.ANY_ATTEMPT, "the job's suspension", time.time())

    def pod_changed(self, pod: Pod, annotations: Json, deleted: bool) -> None:
        key = (pod.namespace, pod.job)
        pods = self._cache.pods.setdefault(key, {})
        before, pods[pod.uid] = pods.get(pod.uid), pod
        if pod.injected:
            job = self._cache.jobs.get(key) or Job(*key)
            self._injected_pod_changed(
                self._followed.setdefault(pod.uid, _Followed(job)).job, before, pod, deleted
            )
        elif before is None and not deleted and not pod.terminating_since and self._config.injecting:
            background.spawn(self._report_if_missed(pod, annotations))
        if deleted:
            self.forget_pod(pod.namespace, pod.job, pod.uid)

    def forget_pod(self, namespace: str, job: str, uid: str) -> None:
        self._followed.pop(uid, None)
        pods = self._cache.pods.get((namespace, job), {})
        pods.pop(uid, None)
        if not pods:
            self._cache.pods.pop((namespace, job), None)

    async def keep_looking(self) -> None:
        """For what no watch reports."""
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            self._look_for_held_gpus()
            self._look_for_unpatched_agents()

    def _injected_pod_changed(self, job: Job, before: Pod | None, pod: Pod, deleted: bool) -> None:
        now = time.time()
        alone = len(self._cache.pods[pod.namespace, pod.job]) < 2
        if pod.terminating_since and pod.running and not alone and not (before and before.terminating_since):
            at = min(now, pod.terminating_since + 1)  # which is in whole seconds
            background.spawn(self._sidecars.pod_going(_name(job), pod, at, lambda: self._pods_of(job)))
        for ending in pod.endings:
            if (before and ending in before.endings) or now - ending.at > _STALE_SECONDS:
                continue
            self._recorder.record(job, ending)
            # In case the sidecar could not be asked, or only the container was killed.
            if ending.training and not alone:
                why = f"the termination of pod {pod.name}"
                self._notify(job, ending.training, why, min(now, ending.at + 1 - (ending.seconds or 0)))
        if deleted and pod.running:
            detail = "the pod was removed before the kubelet reported its end"
            self._recorder.record(job, Ending(pod.uid[-12:], pod.name, now, UNKNOWN, detail=detail))
        if pod.unpullable:
            message = (
                f"pod {pod.name} cannot start, because {NAME}'s image {pod.unpullable} cannot be pulled. "
                "Fix the chart's image or sidecar.imagePullSecrets, or set injection.enabled=false; "
                "then delete the pod"
            )
            self._events.warn(on_job(job), "SidecarImageUnpullable", message)

    def _notify(self, job: Job, attempt: str, why: str, at: float) -> None:
        background.spawn(self._sidecars.notify(_name(job), attempt, why, at, lambda: self._pods_of(job)))

    def _pods_of(self, job: Job) -> list[Pod]:
        pods = self._cache.pods.get((job.namespace, job.name), {}).values()
        return [pod for pod in pods if pod.injected and self._followed[pod.uid].job.uid == job.uid]

    async def _report_if_missed(self, pod: Pod, annotations: Json) -> None:
        settings, _, _ = await self._admission.settings(pod.namespace, pod.job, annotations)
        namespace = await self._cache.namespace(pod.namespace) if settings.enabled else None
        if namespace and self._config.selects(namespace.labels):
            message = (
                f"{NAME} is enabled for job {pod.job}, but this pod was not injected and will end as stock. "
                f"Run `{NAME} doctor`; a pod that replaces this one gets another chance"
            )
            self._events.warn(on_pod(pod), "InjectionMissed", message, then=metrics.missed.inc)

    def _look_for_held_gpus(self) -> None:
        now = time.monotonic()
        finished = [job for job in self._cache.jobs.values() if job.finished]
        self._finished_since = {job.uid: self._finished_since.get(job.uid, now) for job in finished}
        for job in finished:
            gpus = sum(pod.holds_gpus for pod in self._pods_of(job) if not pod.terminating_since)
            if gpus and (job.keeps_pods or now - self._finished_since[job.uid] > _CLEANUP_SECONDS):
                message = (
                    f"the job has finished, but its pods still hold {gpus} GPUs. "
                    "Delete the job, and use cleanPodPolicy: All to free them next time"
                )
                self._events.warn(on_job(job), "FinishedJobHoldsGPUs", message)

    def _look_for_unpatched_agents(self) -> None:
        now = time.monotonic()
        for pods in self._cache.pods.values():
            for pod in pods.values():
                followed = self._followed.get(pod.uid)
                if followed and followed.ask_at is not None and followed.ask_at <= now and pod.running:
                    followed.ask_at = None
                    background.spawn(self._ask_about_patch(pod, followed))

    async def _ask_about_patch(self, pod: Pod, followed: _Followed) -> None:
        state = await self._sidecars.survey(pod) or {}
        if state.get("agent") == "unpatched":
            message = (
                f"the agent in pod {pod.name} runs without the patch and will end as stock. "
                f"See `kubectl logs {pod.name} -c {SIDECAR}`"
            )
            self._events.warn(on_job(followed.job), "AgentUnpatched", message)
        # While it is loading, the patch may still find that it does not know the agent.
        elif state.get("state") in (None, "loading"):
            followed.asked += 1
            followed.ask_at = time.monotonic() + min(followed.asked * _ROUND_SECONDS, 300)


def _name(job: Job) -> str:
    return f"{job.namespace}/{job.name}/{job.uid}"
