"""A stand-in for the JobSet controller. Its Jobs run under Kubernetes' own, and it never restarts them."""

import copy
from collections.abc import Iterator

from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.kinds.batch_job import BATCH_JOB, JOB_SET_LABEL
from hyperpod_graceful.kinds.job_set import PART_LABEL
from hyperpod_graceful.kinds.kind import true_conditions
from hyperpod_graceful.model.names import Json
from tools.stand_in import objects


def reconcile(kube: Kube, job_set: Json) -> None:
    if true_conditions(job_set).keys() & {"Completed", "Failed"}:
        return
    name, folder = job_set["metadata"]["name"], BATCH_JOB.path(job_set["metadata"]["namespace"])
    jobs, suspend = objects.children(kube, job_set, folder), job_set["spec"].get("suspend", False)
    if not jobs:
        metadata = objects.owned_by(job_set, name)
        service = objects.headless_service(metadata, {JOB_SET_LABEL: name}, publishNotReadyAddresses=True)
        objects.create(kube, objects.core_folder(job_set, "services"), service)
    wanted = {job["metadata"]["name"]: job for job in _wanted(job_set)}
    for job_name, job in wanted.items():
        if job_name not in jobs:
            objects.create(kube, folder, {**job, "spec": {**job["spec"], "suspend": suspend}})
        elif jobs[job_name]["spec"]["suspend"] != suspend:
            kube.patch(f"{folder}/{job_name}", {"spec": {"suspend": suspend}})

    states = [true_conditions(jobs.get(job_name, {})) for job_name in wanted]
    condition = "Suspended" if suspend else None
    if any("Failed" in each for each in states):
        condition = "Failed"
    elif all("Complete" in each for each in states):
        condition = "Completed"
    parts = [
        {"name": job["metadata"]["labels"][PART_LABEL], "ready": int(bool(job["status"].get("ready")))}
        for job in jobs.values()
    ]
    objects.set_status(kube, job_set, condition, replicatedJobsStatus=parts)


def _wanted(job_set: Json) -> Iterator[Json]:
    name = job_set["metadata"]["name"]
    for part in job_set["spec"]["replicatedJobs"]:
        for index in range(part.get("replicas", 1)):
            labels = {
                JOB_SET_LABEL: name,
                PART_LABEL: part["name"],
                "jobset.sigs.k8s.io/job-index": str(index),
            }
            spec = {"completionMode": "Indexed", **copy.deepcopy(part["template"]["spec"])}
            pod = spec["template"].setdefault("metadata", {})
            pod["labels"] = {**pod.get("labels", {}), **labels}
            spec["template"]["spec"] = {
                "restartPolicy": "OnFailure",
                "subdomain": name,
                **spec["template"]["spec"],
            }
            given = part["template"].get("metadata", {})
            labels = {**given.get("labels", {}), **labels}
            metadata = objects.owned_by(
                job_set, f"{name}-{part['name']}-{index}", labels, given.get("annotations")
            )
            yield BATCH_JOB.job_body(metadata, spec)
