"""Answers admission requests. It never denies: on any error of ours the object passes unchanged."""

import asyncio
import base64
import json
import logging
import secrets
from dataclasses import replace

from hyperpod_graceful.cluster import metrics
from hyperpod_graceful.cluster.cache import ClusterCache, Job, our_annotations
from hyperpod_graceful.cluster.events import Events, on_job
from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.injection import limits
from hyperpod_graceful.injection.pod import inject
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.names import JOB_LABEL, NAME, Json
from hyperpod_graceful.model.settings import Settings, resolve

log = logging.getLogger(__name__)

_MOST_WARNINGS = 12  # the API server cuts warnings off at 4 KiB in all


class Admission:
    def __init__(self, config: Config, cache: ClusterCache, events: Events) -> None:
        self._config, self._cache, self._events = config, cache, events

    async def review_pod(self, request: Json) -> Json:
        try:
            with metrics.admission_seconds.time():
                return await self._inject(request)
        except Exception as error:
            log.exception("admitted a pod unchanged after an error")
            metrics.skips.labels("error").inc()
            return _allow(request, [f"the pod is not injected, because of an error of ours: {error!r}"])

    async def review_job(self, request: Json) -> Json:
        try:
            job, old = request["object"], request.get("oldObject")
            if old and (old.get("spec"), our_annotations(old)) == (job.get("spec"), our_annotations(job)):
                return _allow(request, [])  # nothing that we check has changed
            namespace = await self._cache.namespace(request["namespace"])
            inherited = [namespace.annotations] if namespace else []
            findings = await asyncio.to_thread(check_job, job, inherited, self._config.defaults)
            return _allow(request, [finding.one_line() for finding in findings])
        except Exception as error:
            log.exception("could not check a job")
            return _allow(request, [f"the job was not checked, because of an error of ours: {error!r}"])

    async def settings(self, namespace: str, name: str, own: Json) -> tuple[Settings, list[str], Job | None]:
        """The settings of a job's pod that has `own` annotations. A layer that cannot be read is left out."""
        answers = await asyncio.gather(
            self._cache.job(namespace, name), self._cache.namespace(namespace), return_exceptions=True
        )
        layers, unread = [own], []
        for what, answer in zip(("job", "namespace"), answers, strict=True):
            if isinstance(answer, ApiError):
                unread.append(f"could not read the {what}'s annotations: {answer}")
            elif isinstance(answer, BaseException):
                raise answer
            elif answer:
                layers.append(answer.annotations or {})
        settings, warnings = resolve(layers, self._config.defaults)
        return settings, [*warnings, *unread], answers[0] if isinstance(answers[0], Job) else None

    async def _inject(self, request: Json) -> Json:
        pod, namespace = request["object"], request["namespace"]
        name = pod["metadata"]["labels"][JOB_LABEL]
        settings, warnings, job = await self.settings(namespace, name, our_annotations(pod))
        ranges = self._cache.limit_ranges.get(namespace, {}).values()
        resources = limits.fit(self._config.sidecar.resources, (limit for each in ranges for limit in each))
        result = inject(
            pod,
            settings,
            replace(self._config.sidecar, resources=resources),
            secrets.token_hex(16),
            run_id=job.uid if job else None,
            log_text=getattr(self._config, "log_text", True),
        )
        warnings += result.warnings
        if not request.get("dryRun"):
            (metrics.skips.labels(result.skipped) if result.skipped else metrics.injections).inc()
            if job:  # admission warnings go to the controller that creates the pod, not to a person
                for warning in warnings[:_MOST_WARNINGS]:
                    self._events.warn(on_job(job), "InjectionWarning", warning, once_per=warning)
        return _allow(request, warnings, changes(pod, result.pod))


def changes(before: Json, after: Json) -> list[Json]:
    """A JSON patch that sets each changed field whole. An injection never removes one."""
    return [
        {"op": "add", "path": f"/{section}/{key}", "value": value}
        for section in ("metadata", "spec")
        for key, value in after[section].items()
        if before[section].get(key) != value
    ]


def _allow(request: Json, warnings: list[str], patch: list[Json] | None = None) -> Json:
    response = {"uid": request["uid"], "allowed": True}
    if len(warnings) > _MOST_WARNINGS:
        warnings = [
            *warnings[:_MOST_WARNINGS],
            f"and {len(warnings) - _MOST_WARNINGS} more; see `{NAME} check`",
        ]
    if warnings:
        response["warnings"] = [f"{NAME}: {warning}"[:300] for warning in warnings]
    if patch:
        response.update(patchType="JSONPatch", patch=base64.b64encode(json.dumps(patch).encode()).decode())
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
