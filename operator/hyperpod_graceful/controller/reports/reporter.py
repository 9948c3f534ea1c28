"""Starts a tracker for each job that changes, and looks after the reports that no tracker holds."""

import asyncio
import logging
import time
from collections import Counter

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.controller.reports import expiry
from hyperpod_graceful.controller.reports.tracker import JobTracker, Services
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.jobs import Job, JobKey
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.model.reports import GONE_AT, JOB_NAME_LABEL, Report, report_name
from hyperpod_graceful_patch.log import ignored

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_SWEEP_SECONDS = 60.0
LISTING_SECONDS = 3.0  # after a start, the watch on jobs usually needs less than this to catch up


class Reporter:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._trackers: dict[str, JobTracker] = {}
        self._lookups: dict[JobKey, asyncio.Future[list[Report]]] = {}

    def job_changed(self, job: Job, deleted: bool) -> None:
        if self._may_have_report(job):
            tracker = self._track(job)
            tracker.job, tracker.gone = job, deleted

    def pod_changed(self, job: Job, pod: Pod, endings: list[Ending]) -> None:
        metrics.open_namespace(job.namespace)
        tracker = self._track(job)
        tracker.nodes[pod.name] = pod.node or ""
        tracker.wake(*endings)

    def nodes_changed(self) -> None:
        marked = self._services.cache.marked_nodes
        for tracker in self._trackers.values():
            if not marked.keys().isdisjoint(tracker.nodes.values()):
                tracker.wake()

    async def find_owner(self, pod: Pod) -> Job:
        """For a pod whose job this replica has not seen: the watch is behind, or the job is gone and
        only its report knows its uid."""
        key, cache = pod.job, self._services.cache
        if key not in self._lookups:
            self._lookups[key] = asyncio.ensure_future(self._look_up(key))
        reports = await self._lookups[key]
        if pod.uid in cache.owners and cache.owner(pod).uid:
            return cache.owner(pod)
        jobs = [Job(*key, each.uid, created=each.created) for each in reports if each.job_key == key]
        earlier = [job for job in (cache.jobs.get(key), *jobs) if job and pod.may_belong_to(job)]
        job = max(earlier, key=lambda job: job.created, default=Job(*key))
        cache.adopt(job)
        return job

    async def run(self) -> None:
        await asyncio.gather(self._follow_lease(), self._sweep_now_and_then())

    async def close(self, seconds: float) -> None:
        for tracker in self._trackers.values():
            tracker.close()
        deadline = time.monotonic() + seconds
        while self._trackers and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def sweep(self) -> None:
        """Deletes what has expired, and closes the reports of jobs that went while no operator ran."""
        config, store = self._services.config, self._services.store
        listed = await store.list_metadata()
        jobs = [*self._services.cache.jobs.values(), *(tracker.job for tracker in self._trackers.values())]
        known = {(job.namespace, report_name(job)) for job in jobs}
        for metadata in listed:
            namespace, name = metadata["namespace"], (metadata.get("labels") or {}).get(JOB_NAME_LABEL)
            if name and not expiry.time_of(metadata, GONE_AT) and (namespace, metadata["name"]) not in known:
                for report in await store.named(namespace, name):
                    if not report.gone and report.kind in KINDS:
                        self._track(Job(*report.job_key, report.uid, created=report.created))
        for metadata in expiry.expired(
            listed, time.time(), config.report_retention, config.reports_per_namespace
        ):
            await store.delete(metadata)

    def _may_have_report(self, job: Job) -> bool:
        """A cluster can hold thousands of Jobs that do not train, and a tracker takes 9 KB."""
        return job.covered or job.uid in self._trackers or bool(self._services.cache.injected_pods(job))

    def _track(self, job: Job) -> JobTracker:
        if job.uid not in self._trackers:
            current = self._services.cache.jobs.get(job.key)
            tracker = self._trackers[job.uid] = JobTracker(self._services, job)
            if current and current.uid == job.uid:
                tracker.job, tracker.gone = current, False
            tracker.nodes = {pod.name: pod.node or "" for pod in self._services.cache.injected_pods(job)}
            background.spawn(self._run(tracker), awaited=False)
        self._trackers[job.uid].wake()
        return self._trackers[job.uid]

    async def _run(self, tracker: JobTracker) -> None:
        try:
            await asyncio.sleep(_TICK_SECONDS)  # A job's pods change together, so wait for all of them.
            await tracker.run()
        finally:
            del self._trackers[tracker.job.uid]

    async def _look_up(self, key: JobKey) -> list[Report]:
        try:
            await asyncio.sleep(LISTING_SECONDS)
            if key in self._services.cache.jobs:
                return []
            return await self._services.store.named(key.namespace, key.name)
        except ApiError:
            ignored()
            return []
        finally:
            del self._lookups[key]

    async def _follow_lease(self) -> None:
        held = False
        while True:
            was_held, held = held, self._services.lease.held
            if held and not was_held:
                cache = self._services.cache  # Pods may still name owners that have been deleted.
                for job in {job.uid: job for job in (*cache.owners.values(), *cache.jobs.values())}.values():
                    if job.uid and self._may_have_report(job):
                        self._track(job)
            reports = [tracker.report for tracker in self._trackers.values() if held and tracker.report]
            metrics.set_unprotected(Counter(each.namespace for each in reports if _is_unprotected(each)))
            await asyncio.sleep(_TICK_SECONDS)

    async def _sweep_now_and_then(self) -> None:
        await asyncio.sleep(LISTING_SECONDS)
        due = 0.0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            metrics.close_namespaces_except(self._services.cache.namespaces)
            if self._services.lease.held and time.monotonic() >= due:
                due = time.monotonic() + min(_SWEEP_SECONDS, self._services.config.report_retention)
                try:
                    await self.sweep()
                except ApiError as error:
                    log.warning("cannot expire reports: %s", error)


def _is_unprotected(report: Report) -> bool:
    return report.verdict == "running" and report.protection is not None and not report.protection.protected
