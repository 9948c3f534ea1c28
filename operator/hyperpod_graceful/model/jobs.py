"""What the operator needs to know of a job and of its namespace."""

from dataclasses import dataclass

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.settings import meant_for_us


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


@dataclass(frozen=True, slots=True)
class Namespace:
    labels: Json
    annotations: Json


def our_annotations(body: Json) -> Json:
    annotations = (body.get("metadata") or {}).get("annotations") or {}
    return {key: value for key, value in annotations.items() if meant_for_us(key)}


def read_job(body: Json) -> Job:
    metadata, spec = body["metadata"], body.get("spec") or {}
    policy = spec.get("runPolicy") or {}
    conditions = (body.get("status") or {}).get("conditions") or []
    true = {condition.get("type") for condition in conditions if condition.get("status") == "True"}
    cleans = policy.get("cleanPodPolicy") or "All"
    return Job(
        *(metadata["namespace"], metadata["name"], metadata["uid"], our_annotations(body)),
        size=sum(
            (group.get("maxReplicas") or group.get("replicas") or 1) + (group.get("spares") or 0)
            for group in spec.get("replicaSpecs") or []
        ),
        suspended=bool(policy.get("suspend")),
        finished=bool(true & {"Completed", "Complete", "Failed"}),
        keeps_pods=cleans == "None" or (cleans == "OnlyComplete" and "Failed" in true),
    )


def read_namespace(body: Json) -> Namespace:
    return Namespace(body["metadata"].get("labels") or {}, our_annotations(body))
