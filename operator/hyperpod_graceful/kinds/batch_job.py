"""Kubernetes' own Job: an indexed one, or a plain one that has a single pod."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from hyperpod_graceful.command_line.address import command_text
from hyperpod_graceful.kinds import retries
from hyperpod_graceful.kinds.kind import POD_TEMPLATE, Group, Kind, Template, with_end
from hyperpod_graceful.model.fields import SCALAR, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.gpus import gpus_of
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import PREFIX, Json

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


class BatchJob(Kind):
    name = "Job"
    api_version = "batch/v1"
    plural = "jobs"
    pod_label = "batch.kubernetes.io/job-name"
    pod_rules = ((JOB_SET_LABEL, "DoesNotExist", ()),)
    job_selector = f"!{JOB_SET_LABEL}"
    always_trains = False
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
            counts_restarts=restarts_in_place(self.templates(body)),
        )

    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        template = {"spec": {**pod_spec, "restartPolicy": "Never"}}
        return self.job_body(metadata, {"completionMode": "Indexed", "completions": 1, "template": template})

    def claims(self, body: object) -> bool:
        """Other schedulers have a kind of this name too. In a file, a sign of training is enough."""
        job, containers = mapping(body), items(body, "spec", "template", "spec", "containers")
        if not super().claims(job) or job.get("apiVersion") not in (None, self.api_version) or _is_part(job):
            return False
        return self.covers(job) or (_has_one_pod(job) and any(map(looks_like_training, containers)))

    def covers(self, body: Json) -> bool:
        return not _is_part(body) and not self.refusal(body)

    def refusal(self, body: Json) -> str | None:
        """Most plain Jobs are backups, migrations and the like, so each has to ask for us itself."""
        if field(body, "spec", "completionMode") == "Indexed":
            return None
        if not _has_one_pod(body):  # Its pods could not be told apart, and would resume each other's work.
            return "a Job of several pods needs completionMode: Indexed"
        return (
            None
            if self.mentions_us(body)
            else f"a Job that is not indexed needs the annotation {PREFIX}enabled"
        )

    def favours_sigkill(self, job: Json) -> bool:
        return retries.favours_sigkill(mapping(job, "spec"))

    def node_counts(self, group: Group, groups: Sequence[Group]) -> set[int]:
        return {1, group.replicas} if group.replicas else set()  # In a sweep, each pod trains alone.

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
        fatal = retries.of_batch_job(mapping(job, "spec"), ("spec",), group, group.replicas or 1)
        return retries.as_findings(fatal, group)

    def is_trainer(self, container: Json) -> bool:
        return looks_like_training(container)


def looks_like_training(container: Json) -> bool:
    return bool(gpus_of(container).number or _LAUNCHER.search(command_text(container)))


def restarts_in_place(templates: Sequence[Template]) -> bool:
    """The Job controller then counts the restarts of init containers too. It is the default in a JobSet."""
    return any(field(each.body, "spec", "restartPolicy") != "Never" for each in templates)


def _is_part(job: Json) -> bool:
    return JOB_SET_LABEL in mapping(job, "metadata", "labels")


def _has_one_pod(job: Json) -> bool:
    return all(field(job, "spec", key) in (None, 0, 1) for key in ("parallelism", "completions"))


def pods_at_once(job: object) -> int | None:
    """For a Job or a template of one. None if `parallelism` is not a number."""
    spec = mapping(job, "spec")
    parallelism, completions = count(spec.get("parallelism", 1)), count(spec.get("completions"))
    return parallelism if parallelism is None or completions is None else min(parallelism, completions)


BATCH_JOB = BatchJob()
