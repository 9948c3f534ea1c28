"""Kubeflow Trainer 2's TrainJob, which runs as a JobSet of the same name."""

from dataclasses import replace
from typing import ClassVar

from hyperpod_graceful.command_line.agent_options import Word
from hyperpod_graceful.kinds.job_set import JobSet
from hyperpod_graceful.kinds.kind import Kind, Template, with_end
from hyperpod_graceful.model.fields import SCALAR, count, field, items, mapping
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import KIND_LABEL, Json


class TrainJob(Kind):
    name = "TrainJob"
    api_version = "trainer.kubeflow.org/v1alpha1"
    plural = "trainjobs"
    pod_label = JobSet.pod_label
    # Nothing on its pods tells them from a JobSet's, so the webhook labels those that it injects.
    pod_rules = (*JobSet.pod_rules, (KIND_LABEL, "In", (name,)))
    made_of = JobSet.name
    installed_by = "Kubeflow Trainer"
    spec_shape: ClassVar[Json] = {
        "runtimeRef": {"name": str},
        "annotations": dict,
        "trainer": {
            "command": [SCALAR],
            "args": [SCALAR],
            "env": [{"name": SCALAR, "value": SCALAR}],
            "numNodes": SCALAR,
            "numProcPerNode": SCALAR,
            "resourcesPerNode": {"limits": dict, "requests": dict},
        },
    }
    required_keys = ("runtimeRef",)

    def templates(self, job: Json) -> list[Template]:
        """The pods' template is in the job's runtime, which is another object."""
        return []

    def checked_templates(self, job: Json) -> list[Template]:
        trainer = mapping(job, "spec", "trainer")
        body = {"spec": {"containers": [{**trainer, "resources": trainer.get("resourcesPerNode")}]}}
        return [Template(body, ("spec", "trainer"), count(trainer.get("numNodes")), partial=True)]

    def ranks_per_pod(self, job: Json) -> Word:
        path = ("spec", "trainer", "numProcPerNode")
        return Word(str(count(field(job, *path)) or "auto"), path)

    def read_state(self, body: Json, job: Job) -> Job:
        jobs = items(body, "status", "jobsStatus")  # Kubeflow Trainer 2.0 never fills this in.
        return replace(
            with_end(job, body, "Complete"),
            size=count(field(body, "spec", "trainer", "numNodes")) or 1,
            suspended=bool(field(body, "spec", "suspend")),
            running=any(each.get("ready") for each in jobs) if jobs else None,
            counts_restarts=True,  # Its runtime decides, and by default it does.
        )

    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        container = pod_spec["containers"][0]
        trainer = {key: container[key] for key in ("image", "command", "args", "env") if key in container}
        trainer |= {"numNodes": 1, "resourcesPerNode": container.get("resources", {})}
        return self.job_body(metadata, {"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer})

    def is_trainer(self, container: Json) -> bool:
        return container.get("name") == "node"


TRAIN_JOB = TrainJob()
