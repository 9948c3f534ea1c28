"""Reads and writes JobReports. A write names the version that it replaces, so a stale writer fails."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import Json, label_value
from hyperpod_graceful.model.reports import (
    JOB_NAME_LABEL,
    RUN_LABEL,
    Report,
    readable_reports,
    report_body,
    report_name,
    reports_path,
    run_label,
)
from hyperpod_graceful_patch.log import ignored

log = logging.getLogger(__name__)

T = TypeVar("T")

_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ReportStore:
    """Without the CRD or permission, the store finds and saves nothing. It raises only transient errors."""

    def __init__(self, kube: Kube, enabled: bool) -> None:
        self.kube, self._enabled = kube, enabled
        self._threads = ThreadPoolExecutor(4)  # not shared, so that many reports never delay the Lease
        self._logged_statuses: set[int] = set()

    async def call(self, request: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, request)

    async def load(self, job: Job) -> tuple[Report | None, str | None]:
        """The report and its resourceVersion. An unreadable report gives only a version, to replace it."""
        body = await self._try(lambda: self.kube.find(f"{reports_path(job.namespace)}/{report_name(job)}"))
        if not body:
            return None, None
        return next(iter(readable_reports([body])), None), body["metadata"]["resourceVersion"]

    async def save(self, report: Report, version: str | None) -> str | None:
        """The new version, or None if the report cannot be stored."""

        def write() -> Json:
            body, folder = report_body(report), reports_path(report.namespace)
            if version:
                try:
                    metadata = {**body["metadata"], "resourceVersion": version}
                    return self.kube.send(
                        "PUT", f"{folder}/{metadata['name']}", {**body, "metadata": metadata}
                    )
                except ApiError as error:
                    if error.status != 404:  # someone has deleted it, and it is made again
                        raise
            return self.kube.send("POST", folder, body)

        written = await self._try(write)
        return written["metadata"]["resourceVersion"] if written else None

    async def named(self, namespace: str, job: str) -> list[Report]:
        """The reports of every job, of any kind, that has had this name."""
        return await self._select(namespace, f"{JOB_NAME_LABEL}={label_value(job)}")

    async def of_run(self, namespace: str, run_id: str) -> list[Report]:
        return await self._select(namespace, f"{RUN_LABEL}={run_label(run_id)}")

    async def _select(self, namespace: str, selector: str) -> list[Report]:
        found = await self._try(lambda: self.kube.get(reports_path(namespace), labelSelector=selector))
        return readable_reports(found["items"]) if found else []

    async def list_metadata(self) -> list[Json]:
        listed = self.kube.list(reports_path(), 30, accept=_METADATA_ONLY)
        return await self._try(lambda: [{**item["metadata"], "managedFields": None} for item in listed]) or []

    async def delete(self, metadata: Json) -> None:
        path = f"{reports_path(metadata['namespace'])}/{metadata['name']}"
        await self._try(lambda: self.kube.delete(path, resourceVersion=metadata["resourceVersion"]))

    async def _try(self, request: Callable[[], T]) -> T | None:
        try:
            return await self.call(request) if self._enabled else None
        except ApiError as error:
            ignored()
            if error.transient:
                raise
            if error.status not in self._logged_statuses:
                log.warning("cannot use JobReports, which `hyperpod-graceful doctor` checks: %s", error)
            self._logged_statuses.add(error.status)
            return None
