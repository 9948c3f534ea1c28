"""Warns of pods that will end as stock: those that were not injected, and those with an unpatched agent."""

import asyncio

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events, on_job, on_pod
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.names import NAME, SIDECAR, Json
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.webhook.admission import Admission


class StockPods:
    def __init__(self, config: Config, cache: ClusterCache, events: Events, sidecars: SidecarClient) -> None:
        self._config, self._cache, self._events, self._sidecars = config, cache, events, sidecars
        self._admission = Admission(config, cache, events)
        self._asked: set[str] = set()

    async def warn_if_missed(self, pod: Pod, annotations: Json) -> None:
        if not self._config.injecting or pod.ended:
            return
        settings, _, job = await self._admission.settings(pod.job, annotations, pod.job_uid, pod.part)
        if job and self._cache.sidecar_cannot_start(job.uid):
            return  # admission left it alone on purpose
        namespace = await self._cache.namespace(pod.namespace) if settings.enabled else None
        if namespace and self._config.selects(namespace.labels):
            message = (
                f"{NAME} is enabled for job {pod.job.name}, but this pod was not injected and will end as "
                f"stock. Run `{NAME} doctor`; a pod that replaces this one gets another chance"
            )
            self._events.warn(on_pod(pod), "InjectionMissed", message, then=metrics.missed.inc)

    def look_for_unpatched_agents(self) -> None:
        jobs = [pods for job, pods in self._cache.pods.items() if KINDS[job.kind].has_agent]
        running = {pod.uid: pod for pods in jobs for pod in pods.values() if pod.running}
        for uid in running.keys() - self._asked:
            background.spawn(self._ask_until_known(running[uid]), awaited=False)
        self._asked = (self._asked & self._cache.owners.keys()) | running.keys()

    async def _ask_until_known(self, pod: Pod) -> None:
        pause = 0
        while job := self._cache.owners.get(pod.uid):
            state = await self._sidecars.survey(self._cache.pods[pod.job][pod.uid])
            if state and state.agent == "unpatched":
                message = (
                    f"the agent in pod {pod.name} runs without the patch and will end as stock. "
                    f"See `kubectl logs {pod.name} -c {SIDECAR}`"
                )
                self._events.warn(on_job(job), "AgentUnpatched", message)
            # While the agent is loading, the patch may still find that it does not know it.
            if state and (state.agent == "unpatched" or state.state not in (None, "loading")):
                return
            await asyncio.sleep(pause := min(pause + 2, 300))
