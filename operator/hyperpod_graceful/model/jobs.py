"""What the operator needs to know of a job and of its namespace."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.settings import meant_for_us

JobVerdict = Literal["pending", "running", "suspended", "completed", "failed", "deleted"]
FINAL_VERDICTS = ("completed", "failed", "deleted")


class JobKey(NamedTuple):
    """Jobs of two kinds may share a name, and a later job may take the key of a deleted one."""

    kind: str
    namespace: str
    name: str


@dataclass(frozen=True, slots=True)
class Job:
    kind: str
    namespace: str
    name: str
    uid: str = ""
    annotations: Json | None = None
    size: int = 0  # the most pods that it may have
    suspended: bool = False
    finished: bool = False
    keeps_pods: bool = False  # whether its controller keeps the pods, given how the job finished
    failed: bool = False
    # Its controller has started an attempt, and this can stay true afterwards. None if it does not say.
    running: bool | None = False
    created: float = 0.0
    finished_at: float | None = None
    template_annotations: Json | None = None  # of its first group of pods
    injected: bool = False  # `inject` changed its templates before it was submitted.
    parts: dict[str, Json] | None = None  # the annotations of a JobSet's replicated jobs that train, by name
    owner: JobKey | None = None  # A JobSet that runs a TrainJob's pods names that TrainJob here.
    owner_uid: str | None = None
    covered: bool = True  # as `Kind.covers` says; otherwise it is known only so that its pods are left alone
    favours_sigkill: bool = False  # as `Kind.favours_sigkill` says
    counts_restarts: bool = False  # a restart of any container in its pods spends one of its retries

    def with_pods(self, any_runs: bool) -> "Job":
        """Where the job's controller does not say whether it runs, its pods do."""
        return replace(self, running=any_runs) if self.running is None else self

    def layers(self, namespace: "Namespace") -> dict[str, Json]:
        """The annotations that decide its settings, those that win first."""
        own = {"template": self.template_annotations or {}, "job": self.annotations or {}}
        return {**own, "namespace": namespace.annotations}

    @property
    def key(self) -> JobKey:
        return JobKey(self.kind, self.namespace, self.name)

    @property
    def verdict(self) -> JobVerdict:
        if self.finished:
            return "failed" if self.failed else "completed"
        return "suspended" if self.suspended else "running" if self.running else "pending"


@dataclass(frozen=True, slots=True)
class Namespace:
    labels: Json
    annotations: Json


def our_annotations(body: Json) -> Json:
    annotations = (body.get("metadata") or {}).get("annotations") or {}
    return {key: value for key, value in annotations.items() if meant_for_us(key)}


def read_namespace(body: Json) -> Namespace:
    return Namespace(body["metadata"].get("labels") or {}, our_annotations(body))
