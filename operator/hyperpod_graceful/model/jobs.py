"""What the operator needs to know of a job and of its namespace."""

from dataclasses import dataclass
from typing import Literal

from hyperpod_graceful.model.names import INJECTED_LABEL, Json
from hyperpod_graceful.model.pods import timestamp
from hyperpod_graceful.model.settings import meant_for_us

Verdict = Literal["pending", "running", "suspended", "completed", "failed", "deleted"]


@dataclass(frozen=True, slots=True)
class Job:
    namespace: str
    name: str
    uid: str = ""
    annotations: Json | None = None
    size: int = 0
    suspended: bool = False
    finished: bool = False
    keeps_pods: bool = False  # whether its cleanPodPolicy keeps the pods, given how it finished
    failed: bool = False
    running: bool = False  # the training operator has started an attempt; it can stay true after that
    created: float = 0.0
    finished_at: float | None = None
    template_annotations: Json | None = None  # of its first group of pods
    injected: bool = False  # by `inject`, before it was submitted

    def layers(self, namespace: "Namespace") -> dict[str, Json]:
        """The annotations that decide its settings, those that win first."""
        own = {"template": self.template_annotations or {}, "job": self.annotations or {}}
        return {**own, "namespace": namespace.annotations}

    @property
    def verdict(self) -> Verdict:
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


def read_job(body: Json) -> Job:
    metadata, spec = body["metadata"], body.get("spec") or {}
    policy, groups = spec.get("runPolicy") or {}, spec.get("replicaSpecs") or []
    conditions = (body.get("status") or {}).get("conditions") or []
    true = {each.get("type"): each for each in conditions if each.get("status") == "True"}
    end = true.get("Failed") or true.get("Completed") or true.get("Complete")
    template = (groups[0].get("template") or {}) if groups else {}
    cleans = policy.get("cleanPodPolicy") or "All"
    return Job(
        *(metadata["namespace"], metadata["name"], metadata["uid"], our_annotations(body)),
        size=sum(
            (group.get("maxReplicas") or group.get("replicas") or 1) + (group.get("spares") or 0)
            for group in groups
        ),
        suspended=bool(policy.get("suspend")),
        finished=bool(end),
        keeps_pods=cleans == "None" or (cleans == "OnlyComplete" and "Failed" in true),
        failed="Failed" in true,
        running="Running" in true,
        created=timestamp(metadata.get("creationTimestamp")),
        finished_at=(timestamp(end.get("lastTransitionTime")) or None) if end else None,
        template_annotations=our_annotations(template),
        injected=INJECTED_LABEL in ((template.get("metadata") or {}).get("labels") or {}),
    )


def read_namespace(body: Json) -> Namespace:
    return Namespace(body["metadata"].get("labels") or {}, our_annotations(body))
