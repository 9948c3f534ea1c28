"""A stand-in for Kubeflow's training-operator 1.7, with the rules of its pkg/controller.v1 that touch us."""

import copy
from collections.abc import Iterator

from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.kinds.kind import true_conditions
from hyperpod_graceful.model.names import Json
from tools.stand_in import objects

_LABEL = "training.kubeflow.org/"
_PORT = 23456
_FIRST_RETRYABLE_CODE = 128


def reconcile(kube: Kube, job: Json) -> None:
    folders = {plural: objects.core_folder(job, plural) for plural in ("pods", "services")}
    found = {plural: objects.children(kube, job, folder) for plural, folder in folders.items()}
    pods, policy = found["pods"], job["spec"].get("runPolicy", {})
    end = next(iter(true_conditions(job).keys() & {"Succeeded", "Failed"}), None)
    if end or policy.get("suspend"):
        if not end or policy.get("cleanPodPolicy", "None") != "None":
            for plural, folder in folders.items():
                for each in found[plural].values():
                    objects.delete(kube, folder, each)
        objects.set_status(kube, job, end or "Suspended")
        return
    if end := _verdict(job, list(pods.values())):
        objects.set_status(kube, job, end)
        return

    for pod, selector in _wanted(job):
        name = pod["metadata"]["name"]
        if name not in found["services"]:
            service = objects.headless_service(objects.owned_by(job, name), selector, ports=[{"port": _PORT}])
            objects.create(kube, folders["services"], service)
        if name not in pods:
            objects.create(kube, folders["pods"], pod)
        elif _phase(pods[name]) == "Failed":
            objects.delete(kube, folders["pods"], pods[name])
    objects.set_status(kube, job, "Running" if "Running" in map(_phase, pods.values()) else "Created")


def _verdict(job: Json, pods: list[Json]) -> str | None:
    """A pod that is being deleted counts like any other."""
    spec, limit = job["spec"], job["spec"].get("runPolicy", {}).get("backoffLimit")
    roles = spec["pytorchReplicaSpecs"]
    restarts = sum(
        status["restartCount"]
        for pod in pods
        if _phase(pod) == "Running" and _policy(job, pod) != "Never"
        for key in ("initContainerStatuses", "containerStatuses")
        for status in pod["status"].get(key, [])
    )
    if limit is not None and restarts >= max(limit, 1):
        return "Failed"
    for pod in (pod for pod in pods if _phase(pod) == "Failed"):
        states = [each["state"] for each in pod["status"].get("containerStatuses", [])]
        code = states[0].get("terminated", {}).get("exitCode", 0) if states else 0
        if _policy(job, pod) == "Never" or (
            _policy(job, pod) == "ExitCode" and 0 < code < _FIRST_RETRYABLE_CODE
        ):
            return "Failed"
    deciding = "Master" if "Master" in roles else "Worker"
    done = sum(_phase(pod) == "Succeeded" and _role(pod) == deciding for pod in pods)
    enough = 1 if "elasticPolicy" in spec else roles[deciding].get("replicas", 1)
    return "Succeeded" if done >= enough else None


def _wanted(job: Json) -> Iterator[tuple[Json, Json]]:
    """Each pod, and the labels that its Service selects."""
    name = job["metadata"]["name"]
    for role, group in job["spec"]["pytorchReplicaSpecs"].items():
        for index in range(group.get("replicas", 1)):
            own = {"job-name": name, "operator-name": "pytorchjob-controller"}
            own |= {"replica-type": role.lower(), "replica-index": str(index)}
            selector = {_LABEL + key: value for key, value in own.items()}
            spec, given = copy.deepcopy(group["template"]["spec"]), group["template"].get("metadata", {})
            policy = group.get("restartPolicy", "OnFailure")
            spec["restartPolicy"] = "Never" if policy == "ExitCode" else policy
            added = [
                {"name": key, "value": str(value)} for key, value in _variables(job, role, index).items()
            ]
            for container in spec["containers"]:
                container["env"] = [*container.get("env", []), *added]
            labels = {**given.get("labels", {}), **selector}
            metadata = objects.owned_by(
                job, f"{name}-{role.lower()}-{index}", labels, given.get("annotations")
            )
            yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, selector


def _variables(job: Json, role: str, index: int) -> Json:
    spec, name = job["spec"], job["metadata"]["name"]
    nodes = sum(group.get("replicas", 1) for group in spec["pytorchReplicaSpecs"].values())
    ranks = spec.get("nprocPerNode", "auto")
    variables: Json = {"PYTHONUNBUFFERED": 1, "PET_NPROC_PER_NODE": ranks, "PET_NNODES": nodes}
    if "Master" in spec["pytorchReplicaSpecs"]:
        rank, master = index + (role == "Worker"), {"MASTER_ADDR": f"{name}-master-0", "MASTER_PORT": _PORT}
        variables |= {**master, **{f"PET_{key}": value for key, value in master.items()}}
        world = nodes * (int(ranks) if ranks.isdecimal() else 1)
        variables |= {"WORLD_SIZE": world, "RANK": rank, "PET_NODE_RANK": rank}
    if (elastic := spec.get("elasticPolicy")) is not None:
        variables["PET_RDZV_BACKEND"] = elastic.get("rdzvBackend", "c10d")
        variables["PET_RDZV_ENDPOINT"] = f"{name}-worker-0:{_PORT}"
        variables["PET_NNODES"] = f"{elastic.get('minReplicas', nodes)}:{elastic.get('maxReplicas', nodes)}"
        if "maxRestarts" in elastic:
            variables["PET_MAX_RESTARTS"] = elastic["maxRestarts"]
    return variables


def _phase(pod: Json) -> str:
    return str(pod.get("status", {}).get("phase"))


def _role(pod: Json) -> str:
    return str(pod["metadata"]["labels"][f"{_LABEL}replica-type"]).title()


def _policy(job: Json, pod: Json) -> str:
    return str(job["spec"]["pytorchReplicaSpecs"][_role(pod)].get("restartPolicy", "OnFailure"))
