"""The interface behind which the operator and the commands know a kind of job. Kinds do no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.command_line.variables import Variables, container_variables
from hyperpod_graceful.model.fields import Path, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.gpus import Gpus
from hyperpod_graceful.model.jobs import Job, our_annotations
from hyperpod_graceful.model.names import INJECTED_LABEL, Json, label_value
from hyperpod_graceful.model.pods import timestamp
from hyperpod_graceful.model.settings import Settings

POD_TEMPLATE = object()  # stands for a pod template in `Kind.spec_shape`


@dataclass(frozen=True)
class Template:
    """One of a job's templates for pods that train."""

    body: Json
    path: Path  # from the top of the job
    replicas: int | None  # None if the job does not state a number


@dataclass(frozen=True)
class Group(Template):
    """A template, with what `check` has worked out about its pods."""

    settings: Settings
    annotated: dict[str, Path]  # where each setting is made; for the namespace's, the job's metadata
    container_names: list[str]
    container: Json  # the training container
    container_path: Path
    gpus: Gpus  # of the training container
    launch: Launch | None

    @property
    def drain_seconds(self) -> float:
        grace = field(self.body, "spec", "terminationGracePeriodSeconds")
        return self.settings.timing(count(grace))[0]


class Kind(ABC):
    """Except in `read_state`, a job may come from a file that nothing has validated: use `model.fields`."""

    name: ClassVar[str]
    api_version: ClassVar[str]
    plural: ClassVar[str]
    pod_label: ClassVar[str]  # the label that holds the job's name on each of its pods
    launcher: ClassVar[str]  # the program that usually starts the ranks
    installed_by: ClassVar[str]  # what to install where the CRD is missing
    # The fields of `spec` that we read, in the notation of manifests/shape.py, and those that must be there.
    spec_shape: ClassVar[Json]
    required_keys: ClassVar[tuple[str, ...]]

    @abstractmethod
    def templates(self, job: Json) -> list[Template]: ...

    @abstractmethod
    def read_state(self, body: Json, job: Job) -> Job:
        """Adds to `job` its size, and what its controller says of it."""

    @abstractmethod
    def build_job(self, metadata: Json, pod_spec: Json) -> Json:
        """The smallest job that runs one such pod."""

    def claims(self, body: object) -> bool:
        """A misspelt kind counts too, so that `check` reports it and does not skip the job."""
        return str(field(body, "kind")).strip().lower() == self.name.lower()

    def job_name(self, pod: Json) -> str | None:
        """The name of the pod's job, or None unless the pod trains for a job of this kind."""
        name: str | None = field(pod, "metadata", "labels", self.pod_label)
        return name

    def pod_selector(self, job: str | None = None) -> str:
        """The label selector for one job's training pods, or for those of all jobs of this kind."""
        return f"{self.pod_label}={label_value(job)}" if job else self.pod_label

    def is_trainer(self, container: Json) -> bool:
        """Whether this container trains. If none does and no annotation names one, the first is taken."""
        return False

    def is_elastic(self, job: Json) -> bool:
        return False

    def variables(self, job: Json, container: Json) -> Variables:
        """The container's environment, with what this kind's controller adds to it."""
        return container_variables(container)

    def check_job(self, job: Json) -> Iterable[Finding]:
        """The mistakes that only this kind of job can have, such as in its retry rules."""
        return ()

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterable[Finding]:
        """The same for one of the job's `groups`, such as in how it starts its ranks."""
        return ()

    @property
    def api_group(self) -> str:
        return self.api_version.partition("/")[0]

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        """The API path of a job, of a namespace's jobs, or of all jobs."""
        parts = ("/apis", self.api_version, namespace and f"namespaces/{namespace}", self.plural, name)
        return "/".join(filter(None, parts))

    def read_job(self, body: Json) -> Job:
        metadata = body["metadata"]
        template = next((each.body for each in self.templates(body)), {})
        job = Job(
            *(self.name, metadata["namespace"], metadata["name"], metadata["uid"], our_annotations(body)),
            created=timestamp(metadata.get("creationTimestamp")),
            template_annotations=our_annotations(template),
            injected=INJECTED_LABEL in mapping(template, "metadata", "labels"),
        )
        return self.read_state(body, job)


def true_conditions(body: Json) -> dict[str, Json]:
    """The job's conditions that hold now, by type."""
    return {
        each.get("type"): each for each in items(body, "status", "conditions") if each.get("status") == "True"
    }
