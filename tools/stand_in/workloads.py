"""The StatefulSets or Deployments that own a job's pods."""

import copy
from collections.abc import Iterator

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.names import Json

GROUP_LABEL = "stand-in/group"


def sizes(job: Json) -> dict[str, int]:
    return {group["name"]: group.get("replicas", 1) for group in job["spec"]["replicaSpecs"]}


def seniority(pod: Json) -> tuple[int, str]:
    """Orders pods for their node ranks. A StatefulSet's replacement takes the place of the pod before it."""
    metadata = pod["metadata"]
    return int(metadata["labels"].get("apps.kubernetes.io/pod-index", 0)), metadata["creationTimestamp"]


def build(job: Json, group: Json) -> Json:
    name = job["metadata"]["name"]
    kind = (job["spec"].get("runPolicy") or {}).get("workloadMode", "StatefulSet")
    selector = {HYPERPOD.pod_label: name, GROUP_LABEL: group["name"]}
    template = copy.deepcopy(group["template"])
    metadata = template.setdefault("metadata", {})
    metadata["labels"] = {**metadata.get("labels", {}), **selector}
    template["spec"]["restartPolicy"] = "Always"
    given = {"NNODES": sum(sizes(job).values()), "NPROC_PER_NODE": job["spec"].get("nprocPerNode", "auto")}
    for container in template["spec"]["containers"]:
        container["env"] = [
            *({"name": k, "value": str(v)} for k, v in given.items()),
            *(container.get("env") or []),
        ]
    replicas = group.get("replicas", 1) + group.get("spares", 0)
    spec = {"replicas": replicas, "selector": {"matchLabels": selector}, "template": template}
    if kind == "StatefulSet":
        spec["podManagementPolicy"] = "Parallel"
    metadata = {"name": f"{name}-{group['name']}".lower(), "namespace": job["metadata"]["namespace"]}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


def apply(kube: Kube, job: Json) -> None:
    """Creates them, or changes only their size."""
    for workload, folder, path in _each(job):
        if existing := kube.find(path):
            existing["spec"]["replicas"] = workload["spec"]["replicas"]
            kube.send("PUT", path, existing)
        else:
            kube.send("POST", folder, workload)


def delete(kube: Kube, job: Json) -> None:
    for _, _, path in _each(job):
        try:
            kube.send("DELETE", path, None)
        except ApiError as error:
            if error.status != 404:
                raise


def _each(job: Json) -> Iterator[tuple[Json, str, str]]:
    for group in job["spec"]["replicaSpecs"]:
        workload = build(job, group)
        folder = f"/apis/apps/v1/namespaces/{job['metadata']['namespace']}/{workload['kind'].lower()}s"
        yield workload, folder, f"{folder}/{workload['metadata']['name']}"
