"""A JobSet, which is made of indexed Jobs. Some of them may do other work than training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from hyperpod_graceful.kinds import retries
from hyperpod_graceful.kinds.batch_job import (
    BATCH_JOB,
    INDEX_LABEL,
    JOB_SET_LABEL,
    JOB_SPEC_SHAPE,
    looks_like_training,
    pods_at_once,
    restarts_in_place,
)
from hyperpod_graceful.kinds.kind import Group, Kind, Template, controller_of, total_replicas, with_end
from hyperpod_graceful.model.fields import SCALAR, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.jobs import Job, JobKey, our_annotations
from hyperpod_graceful.model.names import PREFIX, Json

PART_LABEL = "jobset.sigs.k8s.io/replicatedjob-name"
_STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"  # Kubeflow Trainer's mark on a Job template
_INITIALIZERS = ("dataset-initializer", "model-initializer")


class JobSet(Kind):
    name = "JobSet"
    api_version = "jobset.x-k8s.io/v1alpha2"
    plural = "jobsets"
    pod_label = JOB_SET_LABEL
    pod_rules = ((INDEX_LABEL, "Exists", ()), (PART_LABEL, "NotIn", _INITIALIZERS))
    installed_by = "the JobSet controller"
    spec_shape: ClassVar[Json] = {
        "failurePolicy": dict,
        "replicatedJobs": [
            {
                "name": str,
                "replicas": SCALAR,
                "template": {"metadata": {"annotations": dict, "labels": dict}, "spec": JOB_SPEC_SHAPE},
            }
        ],
    }
    required_keys = ("replicatedJobs", "template")

    def templates(self, job: Json) -> list[Template]:
        found = []
        for at, part in _training_parts(job):
            child, path = mapping(part, "template"), ("spec", "replicatedJobs", at, "template")
            jobs, pods = count(part.get("replicas", 1)), pods_at_once(child)
            size = None if jobs is None or pods is None else jobs * pods
            pod = mapping(child, "spec", "template")
            found.append(Template(pod, (*path, "spec", "template"), size, child=child, child_path=path))
        return found

    def read_state(self, body: Json, job: Job) -> Job:
        owner = controller_of(body)
        return replace(
            with_end(job, body, "Completed"),
            size=sum(each.replicas or 0 for each in self.templates(body)),
            suspended=bool(field(body, "spec", "suspend")),
            running=any(each.get("ready") for each in items(body, "status", "replicatedJobsStatus")),
            parts={part["name"]: our_annotations(part["template"]) for _, part in _training_parts(body)},
            owner=JobKey("TrainJob", job.namespace, owner["name"]) if not self.covers(body) else None,
            owner_uid=owner.get("uid"),
            counts_restarts=restarts_in_place(self.templates(body)),
        )

    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        child = {"spec": BATCH_JOB.build_job({}, pod_spec)["spec"]}
        return self.job_body(metadata, {"replicatedJobs": [{"name": "pods", "template": child}]})

    def covers(self, body: Json) -> bool:
        return controller_of(body).get("kind") != "TrainJob"

    def favours_sigkill(self, job: Json) -> bool:
        restartable = bool(items(job, "spec", "failurePolicy", "rules"))
        return any(
            retries.favours_sigkill(mapping(each.child, "spec"), restartable) for each in self.templates(job)
        )

    def node_counts(self, group: Group, groups: Sequence[Group]) -> set[int]:
        """One pod, one Job, one replicated job or all of them may make up a training."""
        total = total_replicas(groups)
        return set(filter(None, (1, pods_at_once(group.child), group.replicas, total))) if total else set()

    def job_uid(self, pod: Json) -> str | None:
        """Only newer releases of JobSet set this label."""
        uid: str | None = field(pod, "metadata", "labels", "jobset.sigs.k8s.io/jobset-uid")
        return uid

    def part_of(self, pod: Json) -> str | None:
        part: str | None = field(pod, "metadata", "labels", PART_LABEL)
        return part

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
        spec, path = mapping(group.child, "spec"), (*group.child_path, "spec")
        fatal = retries.of_batch_job(spec, path, group, pods_at_once(group.child) or 1)
        part = field(items(job, "spec", "replicatedJobs")[int(group.child_path[2])], "name")
        if fatal and not retries.restarts_job_set(job, part, fatal):
            fix = (
                fatal.fix
                if "failurePolicy" in job["spec"]
                else f"{fatal.fix}; or set failurePolicy.maxRestarts"
            )
            yield from retries.as_findings(fatal._replace(fix=fix), group)

    def is_trainer(self, container: Json) -> bool:
        return looks_like_training(container)


def _training_parts(job_set: Json) -> list[tuple[int, Json]]:
    """The replicated jobs that train, with their indexes. If none shows a sign of training, all count."""
    candidates = [
        (at, mapping(part))
        for at, part in enumerate(items(job_set, "spec", "replicatedJobs"))
        if field(part, "template", "spec", "completionMode") != "NonIndexed"
        and field(part, "name") not in _INITIALIZERS
        and field(part, "template", "metadata", "labels", _STEP_LABEL) in (None, "trainer")
    ]
    if not any(_trains(part) for _, part in candidates):
        return candidates
    return [(at, part) for at, part in candidates if _trains(part) or _has_own_switch(part)]


def _trains(part: Json) -> bool:
    containers = items(part, "template", "spec", "template", "spec", "containers")
    marked = field(part, "template", "metadata", "labels", _STEP_LABEL)
    return bool(marked) or any(looks_like_training(mapping(each)) for each in containers)


def _has_own_switch(part: Json) -> bool:
    owners = (field(part, "template"), field(part, "template", "spec", "template"))
    return any(f"{PREFIX}enabled" in mapping(each, "metadata", "annotations") for each in owners)


JOB_SET = JobSet()
