"""What the operator and `status` need to know of a pod, and no more: thousands are kept in memory."""

from dataclasses import dataclass
from datetime import datetime

from hyperpod_graceful.model.endings import Ending, read_ending
from hyperpod_graceful.model.names import GPU, JOB_LABEL, SIDECAR, Json
from hyperpod_graceful_patch import protocol

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    token: str


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    job: str
    injected: bool
    address: Address | None  # of its sidecar
    running: bool  # whether its training container runs
    holds_gpus: int
    terminating_since: float | None
    unpullable: str | None  # our image, if it cannot be pulled
    endings: tuple[Ending, ...]  # the older first


def read_pod(pod: Json) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    sidecar = _named(spec.get("initContainers"), SIDECAR)
    env = {entry["name"]: entry.get("value") for entry in sidecar.get("env") or []}
    trainer = _named(status.get("containerStatuses"), env.get(protocol.TRAINER))
    waiting = _named(status.get("initContainerStatuses"), SIDECAR).get("state", {}).get("waiting", {})
    ends = [(trainer.get(key) or {}).get("terminated") for key in ("lastState", "state")]
    placed = spec.get("nodeName") and status.get("phase") not in ("Succeeded", "Failed")
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        job=metadata["labels"][JOB_LABEL],
        injected=bool(sidecar),
        address=_address(pod, env),
        running="running" in (trainer.get("state") or {}),
        holds_gpus=sum(map(_gpus, spec["containers"])) if placed else 0,
        terminating_since=_terminating_since(metadata, status),
        unpullable=sidecar["image"] if waiting.get("reason") in _PULL_FAILURES else None,
        # A container that never ran has no id.
        endings=tuple(
            read_ending(metadata["name"], end, timestamp(end.get("finishedAt")))
            for end in ends
            if end and end.get("containerID")
        ),
    )


def timestamp(text: str | None) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else 0.0


def _named(items: list[Json] | None, name: str | None) -> Json:
    return next((item for item in items or [] if item["name"] == name), {})


def _address(pod: Json, env: Json) -> Address | None:
    host, port = (pod.get("status") or {}).get("podIP"), str(env.get(protocol.PORT))
    if not host or not port.isdecimal():  # the port is the pod author's text, and goes into a URL
        return None
    host = f"[{host}]" if ":" in host else host
    return Address(f"http://{host}:{port}", env.get(protocol.TOKEN) or pod["metadata"]["uid"])


def _gpus(container: Json) -> int:
    count = str(((container.get("resources") or {}).get("limits") or {}).get(GPU))
    return int(count) if count.isdecimal() else 0


def _terminating_since(metadata: Json, status: Json) -> float | None:
    if metadata.get("deletionTimestamp"):  # which is the end of the grace period
        return timestamp(metadata["deletionTimestamp"]) - int(metadata.get("deletionGracePeriodSeconds") or 0)
    for condition in status.get("conditions") or []:
        if condition.get("reason") == "TerminationByKubelet":  # node pressure or shutdown: no deletion
            return timestamp(condition.get("lastTransitionTime"))
    return None
