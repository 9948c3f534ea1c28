"""The interface behind which the operator and the commands know a kind of job. Kinds do no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as default
from typing import ClassVar

from hyperpod_graceful.command_line.agent_options import Word
from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.command_line.variables import Variables, container_variables
from hyperpod_graceful.model.fields import Path, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.gpus import Gpus
from hyperpod_graceful.model.jobs import Job, our_annotations
from hyperpod_graceful.model.names import INJECTED_LABEL, Json, label_value, meets
from hyperpod_graceful.model.pods import timestamp
from hyperpod_graceful.model.settings import Settings, meant_for_us

POD_TEMPLATE = object()  # stands for a pod template in `Kind.spec_shape`

LabelRule = tuple[str, str, tuple[str, ...]]  # the key, operator and values of one of `matchExpressions`


@dataclass(frozen=True)
class Template:
    """One of a job's templates for pods that train."""

    body: Json
    path: Path  # from the top of the job
    replicas: int | None  # None if the job does not state a number
    # In a JobSet, the template of the Jobs that own these pods. It has annotations and retry rules too.
    child: Json = default(default_factory=dict, kw_only=True)
    child_path: Path = default(default=(), kw_only=True)
    # A partial template holds only a few fields of one container, as a TrainJob's `trainer` does.
    partial: bool = default(default=False, kw_only=True)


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
    pod_rules: ClassVar[tuple[LabelRule, ...]] = ()  # what else holds for their labels; the chart repeats it
    job_selector: ClassVar[str] = ""  # leaves out objects that `covers` would refuse anyway
    made_of: ClassVar[str | None] = None  # the kind that runs its pods for it
    launcher: ClassVar[str] = "torchrun"  # the program that usually starts the ranks
    has_agent: ClassVar[bool] = False  # otherwise the patch runs as the parent of the pod's command
    always_trains: ClassVar[bool] = True  # otherwise only the job shows whether a pod of it may train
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

    def covers(self, body: Json) -> bool:
        """Whether an object from this kind's API path is a training job, and not a part of another."""
        return True

    def refusal(self, body: Json) -> str | None:
        """Why `covers` is false for an object of this kind, if its owner could change that."""
        return None

    def favours_sigkill(self, job: Json) -> bool:
        """Whether the job's rules retry exit 137 more readily than 124. Without us the kubelet kills a
        pod that saves for too long, so a drain that times out must then exit 137 as well."""
        return False

    def job_name(self, pod: Json) -> str | None:
        """The name of the pod's job, or None unless the pod trains for a job of this kind."""
        labels = field(pod, "metadata", "labels") or {}
        name: str | None = labels.get(self.pod_label)
        return name if name and all(meets(labels, *rule) for rule in self.pod_rules) else None

    def job_uid(self, pod: Json) -> str | None:
        """The UID of the pod's job, if the pod tells it."""
        owner = controller_of(pod)
        return owner.get("uid") if owner.get("kind") == self.name else None

    def part_of(self, pod: Json) -> str | None:
        """The pod's key in `Job.parts`, for a kind that has parts."""
        return None

    def pod_labels(self, job: str) -> dict[str, str]:
        """The fewest labels that make a pod one of this job's."""
        needed = [rule for rule in self.pod_rules if rule[1] in ("In", "Exists")]
        return {self.pod_label: job, **{key: values[0] if values else "0" for key, _, values in needed}}

    def pod_selector(self, job: str | None = None) -> str:
        """The label selector for one job's training pods, or for those of all jobs of this kind."""
        named = f"{self.pod_label}={label_value(job)}" if job else self.pod_label
        return ",".join([named, *(_selector_text(*rule) for rule in self.pod_rules)])

    def is_trainer(self, container: Json) -> bool:
        """Whether this container trains. If none does and no annotation names one, the first is taken."""
        return False

    def is_elastic(self, job: Json) -> bool:
        return False

    def variables(self, job: Json, container: Json) -> Variables:
        """The container's environment, with what this kind's controller adds to it."""
        return container_variables(container)

    def checked_templates(self, job: Json) -> list[Template]:
        """The templates that `check` reads. They include partial ones, which cannot be injected."""
        return self.templates(job)

    def ranks_per_pod(self, job: Json) -> Word | None:
        """The field that the controller gives torchrun as its --nproc_per_node, if it gives one."""
        return None

    def node_counts(self, group: Group, groups: Sequence[Group]) -> set[int]:
        """The numbers of nodes that the group's launcher may rightly be given. Empty if any may be right."""
        return set() if (total := total_replicas(groups)) is None else {total}

    def check_job(self, job: Json) -> Iterable[Finding]:
        """The mistakes that only this kind of job can have, such as in its retry rules."""
        return ()

    def check_group(self, job: Json, group: Group, groups: Sequence[Group]) -> Iterable[Finding]:
        """The same for one of the job's `groups`, such as in how it starts its ranks."""
        return ()

    @property
    def has_crd(self) -> bool:
        return "." in self.api_group

    @property
    def api_group(self) -> str:
        return self.api_version.partition("/")[0]

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        """The API path of a job, of a namespace's jobs, or of all jobs."""
        parts = ("/apis", self.api_version, namespace and f"namespaces/{namespace}", self.plural, name)
        return "/".join(filter(None, parts))

    def job_body(self, metadata: Json, spec: Json) -> Json:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, "spec": spec}

    def mentions_us(self, job: Json) -> bool:
        """Whether the job or one of its templates has an annotation of ours, or was given to `inject`."""
        owners = [job, *(owner for each in self.templates(job) for owner in (each.body, each.child))]
        keys = (key for owner in owners for key in mapping(owner, "metadata", "annotations"))
        is_injected = any(INJECTED_LABEL in mapping(owner, "metadata", "labels") for owner in owners)
        return is_injected or any(map(meant_for_us, keys))

    def read_job(self, body: Json) -> Job:
        metadata = body["metadata"]
        first = next(iter(self.templates(body)), Template({}, (), 0))
        job = Job(
            *(self.name, metadata["namespace"], metadata["name"], metadata["uid"], our_annotations(body)),
            created=timestamp(metadata.get("creationTimestamp")),
            template_annotations=our_annotations(first.child) | our_annotations(first.body),
            injected=INJECTED_LABEL in mapping(first.body, "metadata", "labels"),
            covered=self.covers(body),
            favours_sigkill=self.favours_sigkill(body),
        )
        return self.read_state(body, job)


def total_replicas(templates: Sequence[Template]) -> int | None:
    counts = [each.replicas for each in templates]
    return None if None in counts else sum(filter(None, counts))


def true_conditions(body: Json) -> dict[str, Json]:
    """The job's conditions that hold now, by type."""
    return {
        each.get("type"): each for each in items(body, "status", "conditions") if each.get("status") == "True"
    }


def with_end(job: Job, body: Json, *successes: str) -> Job:
    """Adds how and when the job has ended. `successes` are the types of condition that say it went well."""
    conditions = true_conditions(body)
    end = next(filter(None, map(conditions.get, ("Failed", *successes))), None)
    at = timestamp(field(end, "lastTransitionTime")) or None
    return replace(job, finished=bool(end), failed="Failed" in conditions, finished_at=at)


def controller_of(body: Json) -> Json:
    """The reference to the owner that manages the object, or an empty one."""
    owners = items(body, "metadata", "ownerReferences")
    return next((mapping(each) for each in owners if field(each, "controller")), {})


def _selector_text(key: str, operator: str, values: tuple[str, ...]) -> str:
    if values:
        return f"{key} {operator.lower()} ({','.join(values)})"
    return key if operator == "Exists" else f"!{key}"
