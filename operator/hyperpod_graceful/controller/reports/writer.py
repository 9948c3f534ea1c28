"""Holds one job's report between writes, and moves the metrics by what each write adds to it."""

import secrets
import time
from dataclasses import replace

from hyperpod_graceful.cluster import metrics
from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.cluster.report_store import ReportStore
from hyperpod_graceful.controller.reports import bounds
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.reports import PHASES, GpuSeconds, Report

_PROCESS = secrets.token_hex(4)
_ROUTINE_SECONDS = 60.0  # between writes that only add GPU-seconds
_PODS_PER_SECOND = 50  # a job of 1,000 pods is written at most every 20 s, unless the news is urgent


def is_due(stored: Report | None, report: Report, seconds: float, size: int) -> bool:
    """Whether to write the report, when `seconds` have passed since the last write."""
    if stored is None or any(
        getattr(stored, name) != getattr(report, name) for name in ("verdict", "gone", "saves", "pods_left")
    ):
        return True
    if _news(report) == _news(stored):
        return report.pods_left and seconds >= _ROUTINE_SECONDS
    return not report.pods_left or seconds >= size / _PODS_PER_SECOND


def _news(report: Report) -> Report:
    """The report without the fields that change as time passes."""
    attempts = tuple(replace(each, last_seen=None) for each in report.attempts)
    return replace(report, updated=0, gpu_seconds=GpuSeconds(), writer="", attempts=attempts)


class ReportWriter:
    def __init__(self, store: ReportStore) -> None:
        self._store = store
        self._counted: Report | None = None  # what the metrics already hold
        self._version: str | None = None
        self._written_at = 0.0

    async def load(self, job: Job) -> Report | None:
        stored, self._version = await self._store.load(job)
        if stored and self._counted and stored.writer == _PROCESS:
            _count(self._counted, stored)  # Our last write succeeded, although its answer was lost.
        self._counted = stored
        return stored

    def is_due(self, report: Report, size: int) -> bool:
        return is_due(self._counted, report, time.monotonic() - self._written_at, size)

    async def write(self, report: Report) -> tuple[Report, bool]:
        """The report within its bounds, and whether it is stored. After a 409, load it again."""
        report = replace(bounds.within_bytes(report), writer=_PROCESS)
        blank = Report(report.namespace, report.job, report.uid, report.created)
        try:
            version = await self._store.save(report, self._version)
        except ApiError:
            self._counted = self._counted or blank
            raise
        # With nowhere to store a report, what the pods remember may have been counted by an earlier writer.
        _count(self._counted or (blank if version else report), report)
        self._counted, self._version, self._written_at = report, version or self._version, time.monotonic()
        return report, version is not None


def _count(before: Report, after: Report) -> None:
    name, old, new = after.namespace, before.preemptions, after.preemptions
    spent, costs = before.costs, after.costs
    steps = [
        (metrics.preemptions.labels(name, "true"), old.saved, new.saved),
        (metrics.preemptions.labels(name, "false"), old.unsaved, new.unsaved),
        (metrics.kept_seconds.labels(name), old.kept_seconds, new.kept_seconds),
        (metrics.lost_gpu_seconds.labels(name), spent.lost_gpu_seconds, costs.lost_gpu_seconds),
        (metrics.saving_gpu_seconds.labels(name), spent.saving_gpu_seconds, costs.saving_gpu_seconds),
    ]
    for phase in PHASES:
        amounts = [getattr(each.gpu_seconds, phase.replace("-", "_")) for each in (before, after)]
        steps.append((metrics.gpu_seconds.labels(name, phase), amounts[0], amounts[1]))
    for counter, was, now in steps:
        counter.inc(max(now - was, 0))
