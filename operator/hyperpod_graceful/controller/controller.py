"""Puts each change into the cache, asks `decisions` what it calls for, and performs those actions."""

import asyncio
import time
from collections.abc import Iterable

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events, on_job
from hyperpod_graceful.cluster.lease import Lease
from hyperpod_graceful.cluster.report_store import ReportStore
from hyperpod_graceful.controller import decisions
from hyperpod_graceful.controller.ending_events import EndingEvents
from hyperpod_graceful.controller.notices import Notices
from hyperpod_graceful.controller.reports.reporter import Reporter
from hyperpod_graceful.controller.reports.tracker import Services
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.controller.stock_pods import StockPods
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.log import debug

_ROUND_SECONDS = 2.0


class Controller:
    def __init__(
        self, config: Config, cache: ClusterCache, events: Events, sidecars: SidecarClient, lease: Lease
    ) -> None:
        self._cache, self._events = cache, events
        self._notices, self._endings = Notices(cache, sidecars), EndingEvents(events, lease)
        self._stock_pods = StockPods(config, cache, events, sidecars)
        store = ReportStore(events.kube, config.store_reports)
        self.reporter = Reporter(Services(config, cache, events, sidecars, lease, store))
        self._finished_since: dict[str, float] = {}

    def job_changed(self, job: Job, deleted: bool) -> None:
        if deleted:
            self._cache.remove_job(job)
        else:
            self._perform(job, decisions.job_changed(self._cache.set_job(job), job, time.time()))
        self.reporter.job_changed(job, deleted)

    def pod_changed(self, pod: Pod, annotations: Json, deleted: bool) -> None:
        before = self._cache.set_pod(pod)
        if pod.injected:
            job, has_peers = self._cache.owner(pod), len(self._cache.pods[pod.job]) > 1
            actions = list(decisions.pod_changed(job, before, pod, deleted, has_peers, time.time()))
            self._perform(job, actions)
            endings = [action for action in actions if isinstance(action, Ending)]
            if job.uid:
                self._record(job, pod, endings)
            elif endings or before is None:
                background.spawn(self._record_when_owner_is_found(pod, endings))
        elif before is None and not deleted and not pod.terminating_since:
            background.spawn(self._stock_pods.warn_if_missed(pod, annotations))
        if deleted:
            self._cache.remove_pod(pod)

    def node_changed(self, name: str, mark: str | None) -> None:
        self._cache.marked_nodes.pop(name, None)
        if mark:
            self._cache.marked_nodes[name] = mark
            self.reporter.nodes_changed()

    async def run_rounds(self) -> None:
        """Looks periodically for what no watch reports: GPUs that stay held, and unpatched agents."""
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            now = time.monotonic()
            finished = [job for job in self._cache.jobs.values() if job.finished]
            self._finished_since = {job.uid: self._finished_since.get(job.uid, now) for job in finished}
            for job in finished:
                pods, seconds = self._cache.injected_pods(job), now - self._finished_since[job.uid]
                self._perform(job, decisions.job_stays_finished(job, pods, seconds))
            self._stock_pods.look_for_unpatched_agents()

    def _perform(self, job: Job, actions: Iterable[decisions.Action]) -> None:
        for action in actions:
            debug("job %s/%s: %s", job.namespace, job.name, action)
            if isinstance(action, decisions.Notify):
                background.spawn(self._notices.send(job, action))
            elif isinstance(action, decisions.Warn):
                self._events.warn(on_job(job), action.reason, action.message)

    def _record(self, job: Job, pod: Pod, endings: list[Ending]) -> None:
        for ending in endings:
            self._endings.record(job, ending)
        if job.uid:
            self.reporter.pod_changed(job, pod, endings)

    async def _record_when_owner_is_found(self, pod: Pod, endings: list[Ending]) -> None:
        self._record(await self.reporter.find_owner(pod), pod, endings)
