"""A stand-in for Kubeflow Trainer 2: it makes a JobSet from a TrainJob and its torch runtime."""

import copy

from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.kinds.job_set import JOB_SET
from hyperpod_graceful.kinds.kind import true_conditions
from hyperpod_graceful.kinds.train_job import TRAIN_JOB
from hyperpod_graceful.model.names import Json
from tools.stand_in import objects

# Any name of a ClusterTrainingRuntime stands for this one, which is like Kubeflow's torch-distributed.
_NODE = {"name": "node", "template": {"spec": {"template": {"spec": {"containers": [{"name": "node"}]}}}}}
_CONDITIONS = {"Completed": "Complete", "Failed": "Failed", "Suspended": "Suspended"}


def reconcile(kube: Kube, job: Json) -> None:
    name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
    folder, suspend = JOB_SET.path(namespace), job["spec"].get("suspend", False)
    if not (job_set := objects.children(kube, job, folder).get(name)):
        spec = {**_job_set_spec(kube, job), "suspend": suspend}
        objects.create(kube, folder, JOB_SET.job_body(objects.owned_by(job, name), spec))
        return
    if job_set["spec"]["suspend"] != suspend:
        kube.patch(f"{folder}/{name}", {"spec": {"suspend": suspend}})
    condition = next((_CONDITIONS[each] for each in true_conditions(job_set)), None)
    objects.set_status(
        kube, job, condition, jobsStatus=job_set.get("status", {}).get("replicatedJobsStatus", [])
    )


def _job_set_spec(kube: Kube, job: Json) -> Json:
    reference, trainer = job["spec"]["runtimeRef"], job["spec"].get("trainer", {})
    spec: Json = {"replicatedJobs": [copy.deepcopy(_NODE)]}
    if reference.get("kind") == "TrainingRuntime":
        folder = f"/apis/{TRAIN_JOB.api_version}/namespaces/{job['metadata']['namespace']}/trainingruntimes"
        spec = kube.get(f"{folder}/{reference['name']}")["spec"]["template"]["spec"]
    name, nodes = job["metadata"]["name"], trainer.get("numNodes", 1)
    (node,) = [part["template"]["spec"] for part in spec["replicatedJobs"] if part["name"] == "node"]
    node.update(parallelism=nodes, completions=nodes)
    container = node["template"]["spec"]["containers"][0]
    container |= {key: trainer[key] for key in ("image", "command", "args") if key in trainer}
    container["resources"] = trainer.get("resourcesPerNode", container.get("resources", {}))
    options = {"NNODES": nodes, "NPROC_PER_NODE": trainer.get("numProcPerNode", 1)}
    options |= {"MASTER_ADDR": f"{name}-node-0-0.{name}", "MASTER_PORT": 29500}
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    container["env"] = [
        *container.get("env", []),
        *trainer.get("env", []),
        *({"name": f"PET_{key}", "value": str(value)} for key, value in options.items()),
        {"name": "PET_NODE_RANK", "valueFrom": index},
    ]
    return spec
