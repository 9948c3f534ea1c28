"""Kubeflow's PyTorchJob, as training-operator 1.7 to 1.9 runs it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from hyperpod_graceful.command_line.agent_options import Word
from hyperpod_graceful.kinds import retries
from hyperpod_graceful.kinds.kind import (
    POD_TEMPLATE,
    Group,
    Kind,
    Template,
    total_replicas,
    true_conditions,
    with_end,
)
from hyperpod_graceful.model.fields import SCALAR, count, field, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import Json

_REPLICA_SPEC = {"replicas": SCALAR, "restartPolicy": SCALAR, "template": POD_TEMPLATE}


class PyTorchJob(Kind):
    name = "PyTorchJob"
    api_version = "kubeflow.org/v1"
    plural = "pytorchjobs"
    pod_label = "training.kubeflow.org/job-name"
    # The pods of a TFJob or an MPIJob have `pod_label` too.
    pod_rules = (("training.kubeflow.org/operator-name", "In", ("pytorchjob-controller",)),)
    installed_by = "Kubeflow's training operator"
    spec_shape: ClassVar[Json] = {
        "nprocPerNode": SCALAR,
        "elasticPolicy": dict,
        "pytorchReplicaSpecs": {"Master": _REPLICA_SPEC, "Worker": _REPLICA_SPEC},
        "runPolicy": {"cleanPodPolicy": SCALAR, "backoffLimit": SCALAR},
    }
    required_keys = ("pytorchReplicaSpecs", "template")

    def templates(self, job: Json) -> list[Template]:
        return [
            Template(
                mapping(each, "template"),
                ("spec", "pytorchReplicaSpecs", role, "template"),
                count(mapping(each).get("replicas", 1)),
            )
            for role, each in mapping(job, "spec", "pytorchReplicaSpecs").items()
        ]

    def read_state(self, body: Json, job: Job) -> Job:
        policy = mapping(body, "spec", "runPolicy")
        stated = total_replicas(self.templates(body)) or 0
        return replace(
            with_end(job, body, "Succeeded"),
            size=max(stated, count(field(body, "spec", "elasticPolicy", "maxReplicas")) or 0),
            suspended=bool(policy.get("suspend")),
            running="Running" in true_conditions(body),
            keeps_pods=policy.get("cleanPodPolicy", "None") == "None",
            counts_restarts=policy.get("backoffLimit") is not None,
        )

    def favours_sigkill(self, job: Json) -> bool:
        """ExitCode retries only codes of 128 and above."""
        groups = mapping(job, "spec", "pytorchReplicaSpecs").values()
        return any(field(each, "restartPolicy") == "ExitCode" for each in groups)

    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        # The training operator refuses a template that has no container of this name.
        trainer, *others = pod_spec["containers"]
        template = {"spec": {**pod_spec, "containers": [{**trainer, "name": "pytorch"}, *others]}}
        master = {"replicas": 1, "restartPolicy": "OnFailure", "template": template}
        return self.job_body(metadata, {"pytorchReplicaSpecs": {"Master": master}})

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
        return retries.as_findings(retries.of_pytorch_job(job, group, groups), group)

    def ranks_per_pod(self, job: Json) -> Word:
        older = field(job, "spec", "elasticPolicy", "nProcPerNode") is not None
        path = ("spec", "elasticPolicy", "nProcPerNode") if older else ("spec", "nprocPerNode")
        return Word(str(count(field(job, *path)) or "auto"), path)

    def is_trainer(self, container: Json) -> bool:
        return container.get("name") == "pytorch"

    def is_elastic(self, job: Json) -> bool:
        """Most jobs have an `elasticPolicy` only for its rendezvous, and never change their size."""
        policy = mapping(job, "spec", "elasticPolicy")
        return count(policy.get("minReplicas")) != count(policy.get("maxReplicas"))


PYTORCH_JOB = PyTorchJob()
