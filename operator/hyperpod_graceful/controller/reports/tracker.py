"""Follows one job while it has pods: asks them, updates the report, acts on it and writes it."""

import asyncio
import logging
import time
from dataclasses import dataclass, replace

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events, on_job
from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.cluster.lease import Lease
from hyperpod_graceful.cluster.report_store import ReportStore
from hyperpod_graceful.controller.reports import incidents, save_now, update
from hyperpod_graceful.controller.reports.polling import ReportPoller
from hyperpod_graceful.controller.reports.release import Releaser
from hyperpod_graceful.controller.reports.writer import ReportWriter
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.kinds import KINDS, path_of
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.jobs import Job, Namespace
from hyperpod_graceful.model.reports import Report
from hyperpod_graceful.model.settings import Annotations, Setting, Settings, explain, inherited, resolve
from hyperpod_graceful_patch.log import debug
from hyperpod_graceful_patch.protocol.records import Checkpoint

log = logging.getLogger(__name__)

ROUND_SECONDS = 5.0  # between questions to a job's pods, if nothing else happens
PAUSE_SECONDS = 0.5  # Steps are at least this far apart, so a burst of changes takes one.
_RECENT_SECONDS = 3600.0  # a job that finished earlier, and has no report, gets none: it may have expired


@dataclass(frozen=True)
class Services:
    config: Config
    cache: ClusterCache
    events: Events
    sidecars: SidecarClient
    lease: Lease
    store: ReportStore


class JobTracker:
    def __init__(self, services: Services, job: Job) -> None:
        self.job = job
        self.gone: bool | None = None  # None until a watch or the API server has said
        self.nodes: dict[str, str] = {}  # by pod name
        self.report: Report | None = None  # None unless this replica is the writer
        self._services = services
        self._endings: dict[Ending, float] = {}  # not stored yet, with when each was seen
        self._folded: set[Ending] = set()  # the unstored endings that `report` already has
        self._earlier_checkpoints: list[Checkpoint] | None = None  # None until they have been looked up
        self._woken, self._woken_at, self._closing = asyncio.Event(), time.monotonic(), False
        self._poller, self._writer = ReportPoller(services.sidecars), ReportWriter(services.store)
        self._saver = save_now.Saver(services.sidecars, services.events)
        self._releaser = Releaser(services.config, services.store, services.events)

    def wake(self, *endings: Ending) -> None:
        self._woken_at = time.monotonic()
        self._endings.update(dict.fromkeys(endings, self._woken_at))
        self._woken.set()

    def close(self) -> None:
        """Asks for one last write, so that the next writer finds no gap."""
        self._closing = True
        self._woken.set()

    async def run(self) -> None:
        """Returns when there is nothing to follow until the job or a pod changes."""
        while await self._become_writer():
            self._woken.clear()
            closing = self._closing
            try:
                if (not await self._step(closing) and not self._woken.is_set()) or closing:
                    return
            except ApiError as error:
                log.warning(
                    "the report of job %s/%s has to wait: %s", self.job.namespace, self.job.name, error
                )
                if error.status == 409:
                    self.report = None
                await asyncio.sleep(error.retry_after)
            await asyncio.sleep(PAUSE_SECONDS)
            seconds = PAUSE_SECONDS if self._saver.waiting or not self.report else ROUND_SECONDS
            timer = asyncio.get_running_loop().call_later(seconds, self._woken.set)
            await self._woken.wait()
            timer.cancel()

    async def _become_writer(self) -> bool:
        """Waits for the Lease, but only while this replica has news that the writer may not have stored."""
        lease = self._services.lease
        while not lease.held:
            self.report = None
            self._releaser.reset()
            self._endings = {
                each: seen for each, seen in self._endings.items() if not lease.other_has_stored(seen)
            }
            if self._closing or not (
                self._endings or (self.gone and not lease.other_has_stored(self._woken_at))
            ):
                return False
            await asyncio.sleep(PAUSE_SECONDS)
        return True

    async def _step(self, closing: bool) -> bool:
        """Returns whether there is more to follow."""
        config, cache = self._services.config, self._services.cache
        namespace = await cache.namespace(self.job.namespace) or Namespace({}, {})
        if not (report := self.report or await self._load(namespace)):
            return False
        earlier = await self._checkpoints_of_earlier_jobs()
        pod_reports = [] if closing else await self._poller.poll(cache.injected_pods(self.job))
        endings = [each for each in self._endings if each not in self._folded]
        self._folded.update(endings)
        pods, settings = cache.injected_pods(self.job), self._settings(namespace)
        seen = update.Observation(
            self.job, time.time(), bool(self.gone), pods, pod_reports, endings, self.nodes, settings, earlier
        )
        before, report = report, update.updated(report, seen, config.log_text)
        self.report = report
        debug("job %s/%s is %s; its pods say %s", report.namespace, report.job, report.verdict, seen.states)

        for attempt, incident in incidents.added(before, report):
            reason, message = incidents.event_reason(incident), attempt.describe(incident)
            self._services.events.warn(on_job(self.job), reason, message, once_per=message)
        for message in incidents.resumes(before, report):
            background.spawn(
                self._services.events.post(on_job(self.job), "Resumed", message, message, warning=False)
            )
        self._warn_if_unprotected(report)
        if not closing:
            wanted = save_now.requests(report, seen, cache.marked_nodes)
            self.report = report = await self._saver.step(report, seen, wanted, self._poller.trainer)
        if (closing and pods) or self._writer.is_due(report, max(self.job.size, len(self.nodes))):
            await self._write(report)
        if not closing:
            await self._releaser.step(seen, namespace, self._record_release)
        return bool(pods)

    async def _load(self, namespace: Namespace) -> Report | None:
        """None for a job that gets no report."""
        config, cache, store = self._services.config, self._services.cache, self._services.store
        pods, job = cache.injected_pods(self.job), self.job
        selected = config.injecting and config.selects(namespace.labels)
        layers, defaults = self._layers(namespace)
        enabled = job.covered and (
            job.injected or (selected and resolve(layers.values(), defaults)[0].enabled)
        )
        if self.gone is None:
            body = await store.call(lambda: store.kube.find(path_of(job.key)))
            if self.gone is None:
                self.gone = not body or body["metadata"]["uid"] != job.uid
                self.job = KINDS[job.kind].read_job(body) if body and not self.gone else job
        elif not (enabled or pods or self._endings or self.nodes):
            return None
        now, report = time.time(), await self._writer.load(job)
        if report is None:
            if not (pods or self._endings or (enabled and now - (job.finished_at or now) < _RECENT_SECONDS)):
                return None
            report = Report(job.namespace, job.name, job.uid, job.created, kind=job.kind)
        metrics.open_namespace(job.namespace)
        self._folded = {each for each in self._endings if each.at <= report.counted_until}
        return update.with_gap(report, pods, now)

    async def _checkpoints_of_earlier_jobs(self) -> list[Checkpoint]:
        """A job can continue an earlier job's run only if its run id is not its own UID."""
        job, pods = self.job, self._services.cache.injected_pods(self.job)
        run_id = next((pod.run_id for pod in pods if pod.run_id != job.uid), None)
        if run_id and self._earlier_checkpoints is None:
            reports = await self._services.store.of_run(job.namespace, run_id)
            earlier = [each for each in reports if each.run_id == run_id and each.uid != job.uid]
            self._earlier_checkpoints = [saved for each in earlier for saved in each.loop_checkpoints]
        return self._earlier_checkpoints or []

    async def _write(self, report: Report) -> bool:
        if not self._services.lease.held:
            return False
        self.report, stored = await self._writer.write(report)
        self._endings = {each: seen for each, seen in self._endings.items() if each not in self._folded}
        self._folded.clear()
        return stored

    async def _record_release(self, why: str | None) -> bool:
        return self.report is not None and await self._write(replace(self.report, released=why))

    def _settings(self, namespace: Namespace) -> tuple[Setting, ...]:
        if self.job.injected:  # `inject` saw neither the namespace nor the chart
            found = explain(self.job.layers(Namespace({}, {})), Settings(enabled=True))
            return tuple(replace(each, source="inject") if each.source == "chart" else each for each in found)
        return tuple(explain(*self._layers(namespace)))

    def _layers(self, namespace: Namespace) -> tuple[dict[str, Annotations], Settings]:
        job, made_of = self.job, KINDS[self.job.kind].made_of
        if made_of and (inner := self._services.cache.jobs.get(job.key._replace(kind=made_of))):
            job = replace(
                job, template_annotations={**(inner.annotations or {}), **(inner.template_annotations or {})}
            )
        outer, defaults = inherited(job.kind, namespace.annotations, self._services.config.defaults)
        return {**job.layers(namespace), "namespace": outer}, defaults

    def _warn_if_unprotected(self, report: Report) -> None:
        if not report.protection or report.verdict != "running":
            return
        events, warnings = self._services.events, report.protection.warnings
        if not report.protection.protected:
            message = f"a preemption would lose this job's work: {'; '.join(warnings)}"
            events.warn(on_job(self.job), "JobUnprotected", message)
        elif warnings:
            events.warn(on_job(self.job), "ProtectionWarning", "; ".join(warnings), str(len(warnings)))
