"""Decides what to do about a change. Does no I/O: the controller carries out what these return."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hyperpod_graceful.model.endings import UNKNOWN, Ending
from hyperpod_graceful.model.failures import of_terminated_pod
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import NAME, SIDECAR
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.protocol import sidecar_link

_CLEANUP_SECONDS = 60.0  # for the job's controller to delete a finished job's pods
_STALE_SECONDS = 1800.0  # an older ending's Event may have expired, and must not be made again
_SUSPENSION = "the job's suspension"
_REMEDIES = {
    "architecture": f"Build {NAME}'s image with `make deploy PLATFORM=linux/amd64,linux/arm64`",
    "pull": "Fix the chart's image or sidecar.imagePullSecrets, or set injection.enabled=false",
    "hook": "The pod's FailedPostStartHook Event has the hook's output",
    "crash": f"See `kubectl logs POD -c {SIDECAR} --previous`. After OOMKilled, raise sidecar.resources; "
    "after `exec format error`, build the image for the node's architecture",
}


@dataclass(frozen=True)
class Notify:
    attempt: str | None  # the attempt's key, or None if the sidecar of `pod` is to be asked for it
    why: str
    at: float  # by our own clock
    pod: Pod | None = None  # the terminating pod; for a suspension, the only pod to notify


@dataclass(frozen=True)
class Warn:
    reason: str
    message: str


Action = Notify | Warn | Ending  # an ending is to be recorded


def job_changed(before: Job | None, job: Job, now: float) -> Iterator[Action]:
    """A job that is already suspended when we first see it may still have pods that nobody has told."""
    if job.suspended and not (before and before.suspended and before.uid == job.uid):
        yield Notify(sidecar_link.ANY_ATTEMPT, _SUSPENSION, now)


def pod_changed(
    job: Job, before: Pod | None, pod: Pod, deleted: bool, has_peers: bool, now: float
) -> Iterator[Action]:
    """We date a change by our own clock. Only for a pod that is new to us do we trust other clocks."""
    why = f"the termination of pod {pod.name}"
    if job.suspended and pod.running and before is None:
        yield Notify(sidecar_link.ANY_ATTEMPT, _SUSPENSION, now, pod)  # the job was listed before its pods
    if pod.terminating_since and pod.running and has_peers and not (before and before.terminating_since):
        at = now if before else min(now, pod.terminating_since + 1)  # Kubernetes rounds times down
        yield Notify(None, why, at, pod)
    for ending in pod.endings:
        if ending in before.endings if before else now - ending.at > _STALE_SECONDS:
            continue
        yield replace(ending, failure=of_terminated_pod(ending.failure)) if pod.terminating_since else ending
        # The outcome record names the attempt, in case the sidecar was silent or only the container died.
        if ending.training and has_peers:
            ended = now if before else min(now, ending.at + 1)
            yield Notify(ending.training, why, ended - (ending.seconds or 0), pod)
    if deleted and pod.running:
        detail = "the pod was removed before the kubelet reported its end"
        yield Ending(pod.container or pod.uid[-12:], pod.name, now, UNKNOWN, detail=detail)
    if (fault := pod.sidecar_fault) and not pod.terminating_since:
        message = (
            f"pod {pod.name} cannot start, because {fault.cause}. {_REMEDIES[fault.kind]}. "
            "Delete the pod: its replacement gets no sidecar from the webhook, and runs as stock"
        )
        yield Warn("SidecarImageUnpullable" if fault.kind == "pull" else "SidecarCannotStart", message)


def job_stays_finished(job: Job, pods: list[Pod], seconds: float) -> Iterator[Action]:
    gpus = sum(pod.holds_gpus for pod in pods if not pod.terminating_since)
    if gpus and (job.keeps_pods or seconds > _CLEANUP_SECONDS):
        message = (
            f"the job has finished, but its pods still hold {gpus} GPUs. "
            "Delete the job, and use cleanPodPolicy: All to free them next time"
        )
        yield Warn("FinishedJobHoldsGPUs", message)
