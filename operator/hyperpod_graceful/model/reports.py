"""The JobReport: what is kept of a job once it, its pods and its Events are gone.

Reports are stored, so fields are only ever added. Times are seconds since the epoch.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.jobs import Job, JobKey, JobVerdict
from hyperpod_graceful.model.names import NAME, PREFIX, Json, label_value
from hyperpod_graceful.model.settings import Setting
from hyperpod_graceful_patch.log import suppress
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import Checkpoint, Failure, Incident, Protection, SaveResult

API_VERSION = f"{NAME}.io/v1"
KIND = "JobReport"
JOB_NAME_LABEL = f"{PREFIX}job"
RUN_LABEL = f"{PREFIX}run"
# Annotations that repeat two times of the status, so that expiry needs to list only metadata.
FINISHED_AT = f"{PREFIX}finished-at"
GONE_AT = f"{PREFIX}job-gone-at"

PHASES = ("starting", "training", "draining", "restarting", "held", "crash-looping")
SKEW_SECONDS = 5.0  # by how much nodes' clocks may differ


@dataclass(frozen=True)
class FirstFailure(Failure):
    """Its `kind` can also be "command": the command ended before the agent started."""

    node: str | None = None


@dataclass(frozen=True)
class Attempt:
    number: int  # counts from 1, across suspensions and resizes
    key: str
    nodes: int
    began: float
    ended: float | None = None
    outcome: str | None = None  # once it has ended; "unknown" if no pod said how
    detail: str = ""
    failure: FirstFailure | None = None
    preempted: bool = False
    resumed_step: int | None = None
    checkpoint: Checkpoint | None = None  # what its drain saved
    counted: bool = False  # whether it is in the report's `preemptions`
    resume_check: str | None = None  # "checked", or a sentence on what could not be compared
    fresh_loops: tuple[str, ...] = ()  # the training loops that found no checkpoint of their run
    incidents: tuple[Incident, ...] = ()  # the first few
    lost_seconds: float | None = None  # since its last whole checkpoint; None while that is not known
    saving_seconds: float = 0
    gpus: int = 0
    unsaved_since: float | None = None  # its last checkpoint, or its start; None if we do not see its saves
    last_seen: float | None = None  # when a pod last said that it was under way

    def describe(self, incident: Incident) -> str:
        return f"attempt {self.number}: {incident.text}"


@dataclass(frozen=True)
class Gap:
    """No operator watched the job in this time. Its GPU-seconds are missing, and endings may be."""

    began: float
    ended: float


@dataclass(frozen=True)
class GpuSeconds:
    starting: float = 0
    training: float = 0
    draining: float = 0
    restarting: float = 0
    held: float = 0
    crash_looping: float = 0


@dataclass(frozen=True)
class Outcomes:
    """Counts every ending, also those that were dropped from the list."""

    completed: int = 0
    idle: int = 0
    interrupted: int = 0
    timed_out: int = 0
    failed: int = 0
    unknown: int = 0


@dataclass(frozen=True)
class Preemptions:
    saved: int = 0
    unsaved: int = 0  # we did not see every rank finish a checkpoint
    kept_seconds: float = 0


@dataclass(frozen=True)
class Costs:
    """The sums over all attempts, also those that were dropped from the list."""

    lost_seconds: float = 0
    lost_gpu_seconds: float = 0
    saving_seconds: float = 0
    saving_gpu_seconds: float = 0


@dataclass(frozen=True)
class Dropped:
    """How many entries each list has lost to the report's bounds."""

    attempts: int = 0
    checkpoints: int = 0
    endings: int = 0
    gaps: int = 0


@dataclass(frozen=True)
class Report:
    namespace: str
    job: str
    uid: str  # the job's UID
    created: float  # when the job was created
    updated: float = 0
    verdict: JobVerdict = "pending"
    finished: float | None = None  # when the verdict became completed, failed or deleted
    gone: float | None = None  # when the job was deleted
    pods_left: bool = False  # whether it had pods when the report was last updated
    released: str | None = None  # why we deleted it, if we did
    first_failure: FirstFailure | None = None  # of the latest attempt, or start, that has one
    protection: Protection | None = None  # None until training has shown it
    settings: tuple[Setting, ...] = ()
    attempt_count: int = 0
    attempts: tuple[Attempt, ...] = ()  # the first and the latest, oldest first
    checkpoints: tuple[Checkpoint, ...] = ()  # the latest, oldest first
    run_id: str | None = None  # jobs with the same one resume each other's checkpoints
    loop_checkpoints: tuple[Checkpoint, ...] = ()  # the latest of each training loop, oldest first
    saves: tuple[SaveResult, ...] = ()  # the latest answers to requests to save now
    endings: tuple[Ending, ...] = ()  # oldest first
    outcomes: Outcomes = Outcomes()
    preemptions: Preemptions = Preemptions()
    gpu_seconds: GpuSeconds = GpuSeconds()
    costs: Costs = Costs()
    gaps: tuple[Gap, ...] = ()
    dropped: Dropped = Dropped()
    # The next writer needs the following fields, so that it counts nothing twice.
    answered_request: str | None = None  # the value of the job's annotation that has had its answer
    dropped_ids: tuple[str, ...] = field(default=(), repr=False)  # of the latest endings that were dropped
    counted_until: float = 0  # an ending up to this time may have been counted and its id forgotten
    writer: str = ""
    kind: str = "HyperPodPyTorchJob"  # A stored report that names no kind is of this one.

    @property
    def job_key(self) -> JobKey:
        return JobKey(self.kind, self.namespace, self.job)


def reports_path(namespace: str | None = None) -> str:
    return f"/apis/{API_VERSION}{f'/namespaces/{namespace}' if namespace else ''}/jobreports"


def report_name(job: Job | Report) -> str:
    """A job name that is used again gets a new report."""
    name = job.name if isinstance(job, Job) else job.job
    return f"{label_value(name)}-{hashlib.sha256(job.uid.encode()).hexdigest()[:8]}"


def run_label(run_id: str) -> str:
    """A digest, because a run id can be any text and a label's value cannot."""
    return hashlib.sha256(run_id.encode()).hexdigest()[:32]


def report_body(report: Report) -> Json:
    status = codec.to_json(report)
    spec = {key: status.pop(key) for key in ("job", "uid", "kind")}
    times = {FINISHED_AT: report.finished, GONE_AT: report.gone}
    run = {RUN_LABEL: run_label(report.run_id)} if report.run_id else {}
    metadata = {
        "name": report_name(report),
        "namespace": status.pop("namespace"),
        "labels": {JOB_NAME_LABEL: label_value(report.job), **run},
        "annotations": {key: f"{at:.3f}" for key, at in times.items() if at is not None},
    }
    if report.checkpoints:
        status["lastStep"] = report.checkpoints[-1].step  # for kubectl's column
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec, "status": status}


def read_report(body: Json) -> Report:
    """Raises ValueError if the object is not a report that the operator wrote."""
    status, namespace = body.get("status") or {}, body["metadata"]["namespace"]
    report = codec.from_json(Report, {**status, **(body.get("spec") or {}), "namespace": namespace})
    # The codec keeps only the end of a long list, and these two may be long.
    endings = tuple(codec.from_json(Ending, row) for row in status.get("endings") or ())
    return replace(report, endings=endings, dropped_ids=tuple(status.get("droppedIds") or ()))


def readable_reports(bodies: Iterable[Json]) -> list[Report]:
    """Leaves out any object that the operator did not write."""
    reports = []
    for body in bodies:
        with suppress(ValueError):
            reports.append(read_report(body))
    return reports
