"""AWS's HyperPodPyTorchJob, whose controller starts the ranks through an agent in each pod."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from hyperpod_graceful.command_line.address import command_text
from hyperpod_graceful.command_line.programs import AGENT
from hyperpod_graceful.command_line.variables import UNKNOWN, Variables
from hyperpod_graceful.kinds.hyperpod import agent_rules, job_rules
from hyperpod_graceful.kinds.kind import POD_TEMPLATE, Group, Kind, Template, true_conditions, with_end
from hyperpod_graceful.model.fields import SCALAR, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import Json

_AGENT = re.compile(f"{AGENT}|hyperpod_elastic_agent")


class HyperPodPyTorchJob(Kind):
    name = "HyperPodPyTorchJob"
    api_version = "sagemaker.amazonaws.com/v1"
    plural = "hyperpodpytorchjobs"
    pod_label = "HPJob"
    launcher = AGENT
    has_agent = True
    installed_by = "AWS's HyperPod training operator add-on"
    spec_shape: ClassVar[Json] = {
        "nprocPerNode": SCALAR,
        "replicaSpecs": [{"replicas": SCALAR, "template": POD_TEMPLATE}],
        "runPolicy": {"cleanPodPolicy": SCALAR, "faultDeadlineSeconds": SCALAR},
    }
    required_keys = ("replicaSpecs", "template")

    def templates(self, job: Json) -> list[Template]:
        return [
            Template(
                mapping(each, "template"),
                ("spec", "replicaSpecs", at, "template"),
                count(field(each, "replicas")),
            )
            for at, each in enumerate(items(job, "spec", "replicaSpecs"))
        ]

    def read_state(self, body: Json, job: Job) -> Job:
        policy, conditions = mapping(body, "spec", "runPolicy"), true_conditions(body)
        cleans = policy.get("cleanPodPolicy")
        return replace(
            with_end(job, body, "Completed", "Complete"),
            size=sum(
                (group.get("maxReplicas") or group.get("replicas") or 1) + (group.get("spares") or 0)
                for group in items(body, "spec", "replicaSpecs")
            ),
            suspended=bool(policy.get("suspend")),
            running="Running" in conditions,
            keeps_pods=cleans == "None" or (cleans == "OnlyComplete" and "Failed" in conditions),
        )

    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        group = {"name": "pods", "replicas": 1, "template": {"spec": pod_spec}}
        spec = {"nprocPerNode": "1", "replicaSpecs": [group], "runPolicy": {"cleanPodPolicy": "All"}}
        return self.job_body(metadata, spec)

    def claims(self, body: object) -> bool:
        lacks_kind = "kind" not in mapping(body) and field(body, "spec", "replicaSpecs") is not None
        return lacks_kind or super().claims(body)

    def is_trainer(self, container: Json) -> bool:
        return bool(_AGENT.search(command_text(container)))

    def is_elastic(self, job: Json) -> bool:
        return bool(field(job, "spec", "elasticPolicy"))

    def variables(self, job: Json, container: Json) -> Variables:
        variables, ranks = super().variables(job, container), count(field(job, "spec", "nprocPerNode"))
        # The training operator sets these two. Whether it overrides the manifest's own values is not known.
        known = ranks is not None and "NPROC_PER_NODE" not in variables
        variables.assign("NPROC_PER_NODE", str(ranks) if known else UNKNOWN)
        variables.assign("NNODES", UNKNOWN)
        return variables

    def check_job(self, job: Json) -> Iterator[Finding]:
        return job_rules.check_job(job)

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterator[Finding]:
        yield from job_rules.check_pod(job, group, self.pod_label)
        yield from agent_rules.check_agent(job, group, groups)
        yield from job_rules.check_deadlines(job, group)


HYPERPOD = HyperPodPyTorchJob()
