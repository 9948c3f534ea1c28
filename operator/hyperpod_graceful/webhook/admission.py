"""Answers admission requests. It never denies: on any error of ours the object passes unchanged."""

import asyncio
import base64
import json
import logging
import secrets
from collections.abc import Awaitable, Sequence
from dataclasses import asdict, replace
from typing import TypeVar

from hyperpod_graceful.cluster import metrics
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events, on_job
from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.injection.pod import SKIPS, Injection, inject
from hyperpod_graceful.injection.repair import repair
from hyperpod_graceful.kinds import DEFAULT_KIND, KINDS, job_of
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.jobs import Job, JobKey, our_annotations
from hyperpod_graceful.model.names import NAME, Json
from hyperpod_graceful.model.settings import (
    EXPLANATION,
    Settings,
    explain,
    inherited,
    problems,
    resolve,
)
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful_patch.log import debug

log = logging.getLogger(__name__)

T = TypeVar("T")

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

    async def repair_pod(self, request: Json) -> Json:
        """Sees an injected pod, and sees it again if a LimitRange or a later webhook changes it."""
        try:
            pod, namespace = request["object"], request["namespace"]
            key = job_of(pod)
            job = self._cache.jobs.get(key._replace(namespace=namespace)) if key else None
            # A job that the watch has not shown yet may count restarts, unless it has AWS's agent.
            counts_restarts = job.counts_restarts if job else bool(key and not KINDS[key.kind].has_agent)
            result = repair(pod, self._limit_ranges(namespace), counts_restarts)
            debug("the repair of a pod of %s: %s", key, result.warnings or "none beyond its resources")
            self._warn_on_job(request, job, result.warnings)
            return _allow(request, list(result.warnings), changes(pod, result.pod))
        except Exception as error:
            log.exception("admitted a pod unrepaired after an error")
            return _allow(request, [f"the pod was not checked, because of an error of ours: {error!r}"])

    async def review_job(self, request: Json) -> Json:
        try:
            job, old = request["object"], request.get("oldObject")
            if old and (old.get("spec"), our_annotations(old)) == (job.get("spec"), our_annotations(job)):
                return _allow(request, [])  # nothing that we check has changed
            if explanation := await self._explanation(request):
                return _allow(request, [], explanation)
            namespace = await self._cache.namespace(request["namespace"])
            kind = KINDS.get(job.get("kind"), DEFAULT_KIND)
            outer, defaults = inherited(
                kind.name, namespace.annotations if namespace else {}, self._config.defaults
            )
            asks = kind.mentions_us(job)
            if not kind.covers(job):
                refusal = kind.refusal(job) if asks else None
                return _allow(request, [f"this job is not protected: {refusal}"] if refusal else [])
            if not (kind.has_agent or asks or resolve([outer], defaults)[0].enabled):
                return _allow(request, [])  # The owners of other jobs have not asked for our warnings.
            findings = await asyncio.to_thread(check_job, job, [outer], defaults)
            return _allow(request, [finding.one_line() for finding in findings])
        except Exception as error:
            log.exception("could not check a job")
            return _allow(request, [f"the job was not checked, because of an error of ours: {error!r}"])

    async def settings(
        self, key: JobKey, own: Json, uid: str | None = None, part: str | None = None
    ) -> tuple[Settings, list[str], Job | None]:
        """The settings of a job's pod that has `own` annotations, and the pod's outermost owner.

        A layer that cannot be read is left out. `uid` and `part` are what the pod tells of its job.
        """
        unread: list[str] = []
        job, namespace = await asyncio.gather(
            _or_none(self._cache.job(key, uid), "job", unread),
            _or_none(self._cache.namespace(key.namespace), "namespace", unread),
        )
        layers = [own]
        if job and job.parts is not None:
            if part not in job.parts:
                return Settings(), [], job  # this pod does not train
            layers.append(job.parts[part])
        if job and job.owner and job.owner.kind in self._config.kinds:
            layers.append(job.annotations or {})
            owner = await _or_none(self._cache.job(job.owner, job.owner_uid), job.owner.kind, unread)
            job = replace(owner or Job(*job.owner, job.owner_uid or ""), favours_sigkill=job.favours_sigkill)
        kind = job.kind if job else key.kind
        if kind not in self._config.kinds or (job and not job.covered):
            return Settings(), [], job
        if not (job or own or KINDS[kind].always_trains):
            return Settings(), [], None  # Nothing shows that the namespace's `enabled` means this pod.
        outer, defaults = inherited(kind, namespace.annotations if namespace else {}, self._config.defaults)
        settings, warnings = resolve([*layers, (job.annotations if job else None) or {}, outer], defaults)
        return settings, [*warnings, *unread], job

    async def _inject(self, request: Json) -> Json:
        pod, namespace = request["object"], request["namespace"]
        if not (key := job_of(pod)):
            return _allow(request, [])
        kind, key = KINDS[key.kind], key._replace(namespace=namespace)
        settings, warnings, job = await self.settings(
            key, our_annotations(pod), kind.job_uid(pod), kind.part_of(pod)
        )
        if not (kind.has_agent or settings.enabled or our_annotations(pod) or (job and job.annotations)):
            warnings = []  # a job that has nothing to do with us gets no Event about its namespace
        result = self._injection(KINDS[job.kind] if job else kind, pod, settings, job)
        debug("a pod of %s is %s, with %s", key, result.skipped or "injected", settings)
        # `repair_pod` does this too, but the API server ignores a failed call to it.
        repaired = repair(result.pod, self._limit_ranges(namespace))
        warnings += [*result.warnings, *repaired.warnings]
        if not request.get("dryRun"):
            (metrics.skips.labels(result.skipped) if result.skipped else metrics.injections).inc()
        self._warn_on_job(request, job, warnings)
        return _allow(request, warnings, changes(pod, repaired.pod) + await self._explanation(request))

    def _injection(self, kind: Kind, pod: Json, settings: Settings, job: Job | None) -> Injection:
        config, uid = self._config, job.uid if job else None
        token = secrets.token_hex(16)
        result = inject(
            pod,
            settings,
            self._sidecar_for(job),
            token,
            kind=kind,
            job_uid=uid,
            favours_sigkill=bool(job and job.favours_sigkill),
            log_text=config.log_text,
        )
        if not result.skipped and uid and self._cache.sidecar_cannot_start(uid):
            warning = (
                f"new pods run as stock until the job is submitted again: {SKIPS['sidecar-cannot-start']}"
            )
            return Injection(pod, "sidecar-cannot-start", (warning,))
        return result

    def _sidecar_for(self, job: Job | None) -> SidecarSpec:
        """The job link joins only pods of one release, so after an upgrade a running job keeps its own."""
        ours, pods = self._config.sidecar, self._cache.injected_pods(job) if job else []
        image = next((pod.sidecar_image for pod in pods if pod.terminating_since is None), None)
        # A webhook that only moves our image to a mirror would do so once more.
        is_same = not image or image.rpartition("/")[2] == ours.image.rpartition("/")[2]
        return ours if is_same else replace(ours, image=str(image))

    def _limit_ranges(self, namespace: str) -> list[Json]:
        return [limit for each in self._cache.limit_ranges.get(namespace, {}).values() for limit in each]

    def _warn_on_job(self, request: Json, job: Job | None, warnings: Sequence[str]) -> None:
        """A pod's admission warnings go to the controller that creates it, where no person sees them."""
        if job and not request.get("dryRun"):
            for warning in warnings[:_MOST_WARNINGS]:
                self._events.warn(on_job(job), "InjectionWarning", warning, once_per=warning)

    async def _explanation(self, request: Json) -> list[Json]:
        """A patch that tells `doctor` the namespace's settings, which its user often may not read."""
        if not (request.get("dryRun") and EXPLANATION in our_annotations(request["object"])):
            return []
        namespace = await self._cache.namespace(request["namespace"])
        annotations = namespace.annotations if namespace else {}
        explanation = {
            "injecting": self._config.injecting,
            "settings": list(map(asdict, explain({"namespace": annotations}, self._config.defaults))),
            "problems": [problem.message for problem in problems(annotations)],
        }
        path = f"/metadata/annotations/{EXPLANATION.replace('/', '~1')}"
        return [{"op": "add", "path": path, "value": json.dumps(explanation)}]


async def _or_none(read: Awaitable[T], what: str, unread: list[str]) -> T | None:
    try:
        return await read
    except ApiError as error:
        unread.append(f"could not read the {what}'s annotations: {error}")
        return None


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
