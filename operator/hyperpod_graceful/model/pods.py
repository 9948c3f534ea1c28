"""What the operator and `status` need to know of a pod, and no more: thousands are kept in memory."""

from dataclasses import dataclass, field
from datetime import datetime

from hyperpod_graceful.model.endings import UNKNOWN, Ending, read_ending
from hyperpod_graceful.model.gpus import gpus_of
from hyperpod_graceful.model.jobs import Job, JobKey
from hyperpod_graceful.model.names import SIDECAR, Json
from hyperpod_graceful.model.sidecar_faults import SidecarFault, read_fault
from hyperpod_graceful_patch import variables


@dataclass(frozen=True, slots=True)
class SidecarAddress:
    url: str
    token: str = field(repr=False)  # The debug log prints pods.


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    uid: str
    job: JobKey
    injected: bool
    address: SidecarAddress | None  # of its sidecar
    running: bool  # whether its training container runs
    holds_gpus: int
    terminating_since: float | None
    sidecar_fault: SidecarFault | None
    endings: tuple[Ending, ...]  # the older first
    node: str | None = None
    created: float = 0.0
    container: str = ""  # the id that the ending of its running training container will have
    restarts: int = 0  # of its training container
    pulling: bool = False  # its training container waits for something other than its next restart
    run_id: str | None = None
    ended: bool = False  # It will not run again, though most controllers keep it for its log.
    job_uid: str | None = None  # if the pod tells it
    part: str | None = None  # its key in `Job.parts`
    sidecar_image: str | None = None

    def may_belong_to(self, job: Job) -> bool:
        """A pod that is older than the job belongs to an earlier job of the same name."""
        return self.job_uid == job.uid if self.job_uid else job.created <= self.created

    @property
    def crash_looping(self) -> bool:
        """Whether its training container keeps ending with no record, as it does before training starts."""
        return self.restarts >= 2 and bool(self.endings) and self.endings[-1].outcome == UNKNOWN


def read_pod(pod: Json, job: JobKey, job_uid: str | None = None, part: str | None = None) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    sidecar = _named(spec.get("initContainers"), SIDECAR)
    env = _env(sidecar)
    trainer = _named(status.get("containerStatuses"), env.get(variables.TRAINER))
    waiting = (trainer.get("state") or {}).get("waiting")
    running = "running" in (trainer.get("state") or {})
    ends = [(trainer.get(key) or {}).get("terminated") for key in ("lastState", "state")]
    ended = status.get("phase") in ("Succeeded", "Failed")
    placed = spec.get("nodeName") and not ended
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        job=job,
        injected=bool(sidecar),
        address=_address(pod, env) if sidecar.get("restartPolicy") else None,  # only a native sidecar runs
        running=running,
        holds_gpus=sum(gpus_of(each).number for each in spec["containers"]) if placed else 0,
        terminating_since=_terminating_since(metadata, status),
        sidecar_fault=None if running or any(ends) else _sidecar_fault(sidecar, spec, status),
        # A container that never ran has no id.
        endings=tuple(
            read_ending(metadata["name"], end, timestamp(end.get("finishedAt")))
            for end in ends
            if end and end.get("containerID")
        ),
        node=spec.get("nodeName"),
        created=timestamp(metadata.get("creationTimestamp")),
        container=(trainer.get("containerID") or "")[-12:],
        restarts=trainer.get("restartCount") or 0,
        pulling=not trainer or (waiting is not None and waiting.get("reason") != "CrashLoopBackOff"),
        run_id=_env(_named(spec["containers"], env.get(variables.TRAINER))).get(variables.RUN_ID),
        ended=ended,
        job_uid=job_uid,
        part=part,
        sidecar_image=sidecar.get("image"),
    )


def timestamp(text: str | None) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp() if text else 0.0


def _named(items: list[Json] | None, name: str | None) -> Json:
    return next((item for item in items or [] if item["name"] == name), {})


def _env(container: Json) -> Json:
    return {entry["name"]: entry.get("value") for entry in container.get("env") or []}


def _sidecar_fault(sidecar: Json, spec: Json, status: Json) -> SidecarFault | None:
    """A plain init container with our image may deliver the patch before the sidecar starts."""
    inits, statuses = spec.get("initContainers") or [], status.get("initContainerStatuses")
    ours = [each for each in inits if sidecar and each.get("image") == sidecar.get("image")]
    return next(filter(None, (read_fault(each, _named(statuses, each["name"])) for each in ours)), None)


def _address(pod: Json, env: Json) -> SidecarAddress | None:
    host, port = (pod.get("status") or {}).get("podIP"), str(env.get(variables.PORT))
    if not host or not port.isdecimal():  # the port is the pod author's text, and goes into a URL
        return None
    host = f"[{host}]" if ":" in host else host
    return SidecarAddress(f"http://{host}:{port}", env.get(variables.TOKEN) or pod["metadata"]["uid"])


def _terminating_since(metadata: Json, status: Json) -> float | None:
    if metadata.get("deletionTimestamp"):  # This time is the end of the grace period.
        return timestamp(metadata["deletionTimestamp"]) - int(metadata.get("deletionGracePeriodSeconds") or 0)
    for condition in status.get("conditions") or []:
        if condition.get("reason") == "TerminationByKubelet":  # Node pressure and shutdown delete no pod.
            return timestamp(condition.get("lastTransitionTime"))
    return None
