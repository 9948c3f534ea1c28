"""Decides what to do about a change. Does no I/O: the controller carries out what these return."""

from collections.abc import Iterator
from dataclasses import dataclass

from hyperpod_graceful.model.endings import UNKNOWN, Ending
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import NAME, SIDECAR
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch import protocol

_CLEANUP_SECONDS = 60.0  # for the training operator to delete a finished job's pods
_STALE_SECONDS = 1800.0  # an older ending's Event may have expired, and must not be made again
_REMEDIES = {
    "architecture": f"Build {NAME}'s image with `make deploy PLATFORM=linux/amd64,linux/arm64`",
    "pull": "Fix the chart's image or sidecar.imagePullSecrets, or set injection.enabled=false",
    "hook": "The pod's FailedPostStartHook Event has the hook's output",
    "crash": f"See `kubectl logs POD -c {SIDECAR} --previous`. After OOMKilled, raise sidecar.resources; "
    "after `exec format error`, build the image for the node's architecture",
}


@dataclass(frozen=True)
class Notify:
    attempt: str | Pod  # its key, or the pod whose sidecar is to be asked for the key
    why: str
    at: float


@dataclass(frozen=True)
class Warn:
    reason: str
    message: str


Effect = Notify | Warn | Ending  # an ending is to be recorded


def job_changed(before: Job | None, job: Job, now: float) -> Iterator[Effect]:
    if job.suspended and before and not before.suspended:
        yield Notify(protocol.ANY_ATTEMPT, "the job's suspension", now)


def pod_changed(before: Pod | None, pod: Pod, deleted: bool, has_peers: bool, now: float) -> Iterator[Effect]:
    why = f"the termination of pod {pod.name}"
    if pod.terminating_since and pod.running and has_peers and not (before and before.terminating_since):
        yield Notify(pod, why, min(now, pod.terminating_since + 1))  # Kubernetes rounds times down
    for ending in pod.endings:
        if (before and ending in before.endings) or now - ending.at > _STALE_SECONDS:
            continue
        yield ending
        # The record serves if the sidecar could not be asked, or if only the container was killed.
        if ending.training and has_peers:
            yield Notify(ending.training, why, min(now, ending.at + 1 - (ending.seconds or 0)))
    if deleted and pod.running:
        detail = "the pod was removed before the kubelet reported its end"
        yield Ending(pod.uid[-12:], pod.name, now, UNKNOWN, detail=detail)
    if (fault := pod.sidecar_fault) and not pod.terminating_since:
        message = (
            f"pod {pod.name} cannot start, because {fault.cause}. {_REMEDIES[fault.kind]}. "
            "Delete the pod: its replacement gets no sidecar from the webhook, and runs as stock"
        )
        yield Warn("SidecarImageUnpullable" if fault.kind == "pull" else "SidecarCannotStart", message)


def job_stays_finished(job: Job, pods: list[Pod], seconds: float) -> Iterator[Effect]:
    gpus = sum(pod.holds_gpus for pod in pods if not pod.terminating_since)
    if gpus and (job.keeps_pods or seconds > _CLEANUP_SECONDS):
        message = (
            f"the job has finished, but its pods still hold {gpus} GPUs. "
            "Delete the job, and use cleanPodPolicy: All to free them next time"
        )
        yield Warn("FinishedJobHoldsGPUs", message)
