"""Kubernetes' own Job, with `completionMode: Indexed`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from hyperpod_graceful.command_line.address import command_text
from hyperpod_graceful.kinds import retries
from hyperpod_graceful.kinds.kind import POD_TEMPLATE, Group, Kind, Template, with_end
from hyperpod_graceful.model.fields import SCALAR, count, field, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.gpus import gpus_of
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import Json

INDEX_LABEL = "batch.kubernetes.io/job-completion-index"
JOB_SET_LABEL = "jobset.sigs.k8s.io/jobset-name"  # on a JobSet's Jobs and on their pods
JOB_SPEC_SHAPE = {
    **dict.fromkeys(("completionMode", "completions", "parallelism", "backoffLimit"), SCALAR),
    **dict.fromkeys(("backoffLimitPerIndex", "podReplacementPolicy"), SCALAR),
    "podFailurePolicy": {"rules": [dict]},
    "template": POD_TEMPLATE,
}

_LAUNCHER = re.compile(
    r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate\s+launch|deepspeed|llamafactory-cli)\b"
)


class IndexedJob(Kind):
    name = "Job"
    api_version = "batch/v1"
    plural = "jobs"
    pod_label = "batch.kubernetes.io/job-name"
    pod_rules = ((INDEX_LABEL, "Exists", ()), (JOB_SET_LABEL, "DoesNotExist", ()))
    job_selector = f"!{JOB_SET_LABEL}"
    installed_by = "Kubernetes"
    spec_shape: ClassVar[Json] = JOB_SPEC_SHAPE
    required_keys = ("template",)

    def templates(self, job: Json) -> list[Template]:
        return [Template(mapping(job, "spec", "template"), ("spec", "template"), pods_at_once(job))]

    def read_state(self, body: Json, job: Job) -> Job:
        return replace(
            with_end(job, body, "Complete"),
            size=pods_at_once(body) or 0,
            suspended=bool(field(body, "spec", "suspend")),
            running=bool(field(body, "status", "ready")),
        )

    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        template = {"spec": {**pod_spec, "restartPolicy": "Never"}}
        return self.job_body(metadata, {"completionMode": "Indexed", "completions": 1, "template": template})

    def claims(self, body: object) -> bool:
        """Other schedulers have a kind of this name too."""
        return (
            super().claims(body)
            and field(body, "apiVersion") in (None, self.api_version)
            and self.covers(mapping(body))
        )

    def covers(self, body: Json) -> bool:
        indexed = field(body, "spec", "completionMode") == "Indexed"
        return indexed and JOB_SET_LABEL not in mapping(body, "metadata", "labels")

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
        fatal = retries.of_indexed_job(mapping(job, "spec"), ("spec",), group, group.replicas or 1)
        return retries.as_findings(fatal, group)

    def is_trainer(self, container: Json) -> bool:
        return looks_like_training(container)


def looks_like_training(container: Json) -> bool:
    return bool(gpus_of(container).number or _LAUNCHER.search(command_text(container)))


def pods_at_once(job: object) -> int | None:
    """For a Job or a template of one. None if `parallelism` is not a number."""
    spec = mapping(job, "spec")
    parallelism, completions = count(spec.get("parallelism", 1)), count(spec.get("completions"))
    return parallelism if parallelism is None or completions is None else min(parallelism, completions)


INDEXED_JOB = IndexedJob()
