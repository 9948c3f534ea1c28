"""Rules of AWS's training operator and of task governance that a manifest can break.

All are warnings: that operator is closed source, so none of its rules is certain for every version.
"""

from collections.abc import Iterator

from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.model.fields import count, field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.names import GOVERNED_PREFIX, PREFIX, QUEUE_LABEL, Json
from hyperpod_graceful.model.values import quoted, seconds_text

_LONGEST_NAME = 40
_GENERATED_SUFFIX = 5  # characters that Kubernetes adds to a generateName
_CLEAN_POD_POLICIES = ("All", "OnlyComplete", "None")


def check_job(job: Json) -> Iterator[Finding]:
    yield from _check_name(job)
    yield from _check_clean_up(job)

    ranks = field(job, "spec", "nprocPerNode")
    if ranks is not None and not (
        isinstance(ranks, str) and (count(ranks) or ranks in ("auto", "cpu", "gpu"))
    ):
        cause = "nprocPerNode must be a string that holds auto, cpu, gpu or a number above zero"
        fix = 'write it in quotes, as in "8"'
        yield Finding("bad-nproc-per-node", "warning", ("spec", "nprocPerNode"), cause, fix)


def check_pod(job: Json, group: Group, pod_label: str) -> Iterator[Finding]:
    for at, container in enumerate(items(group.body, "spec", "containers")):
        for index, entry in enumerate(items(container, "env")):
            if field(entry, "name") == "JOB_NAME":
                path = (*group.path, "spec", "containers", at, "env", index)
                cause = "the training operator's webhook has been seen to refuse a job that sets JOB_NAME"
                yield Finding("reserved-variable", "warning", path, cause, "give the variable another name")

    label = field(group.body, "metadata", "labels", pod_label)
    if isinstance(label, str) and label != field(job, "metadata", "name"):
        path = (*group.path, "metadata", "labels", pod_label)
        cause = f"the label {pod_label} says which job a pod belongs to, and {quoted(label)} is not this one"
        yield Finding("reserved-label", "warning", path, cause, "remove it; the training operator sets it")

    if field(group.body, "spec", "restartPolicy") in ("Never", "OnFailure"):
        path = (*group.path, "spec", "restartPolicy")
        cause = "a job's pods always have restartPolicy Always, so a container that exits starts again"
        fix = "remove it, and limit retries with runPolicy.jobMaxRetryCount"
        yield Finding("restart-policy", "warning", path, cause, fix)


def check_deadlines(job: Json, group: Group) -> Iterator[Finding]:
    if not group.settings.enabled:
        return
    timeout, drain = group.drain_seconds, f"{seconds_text(group.drain_seconds)}s"
    path = ("spec", "runPolicy", "faultDeadlineSeconds")
    if (deadline := count(field(job, *path))) and deadline <= timeout:
        cause = f"a drain can take {drain}, so the job can pass its fault deadline of {deadline}s and fail"
        fix = "raise faultDeadlineSeconds above the drain plus a restart, or lower drain-timeout"
        yield Finding("fault-deadline-too-short", "warning", path, cause, fix)

    path = ("spec", "elasticPolicy", "gracefulShutdownTimeoutInSeconds")
    if (needed := count(field(job, *path))) and needed > timeout:
        cause = f"a resize allows {needed}s to checkpoint, but a terminated pod's drain only {drain}"
        fix = f'annotate the job with {PREFIX}drain-timeout: "{needed}"'
        yield Finding("drain-shorter-than-resize", "warning", path, cause, fix)

    path = ("spec", "elasticPolicy", "faultyScaleDownTimeoutInSeconds")
    if (patience := count(field(job, *path))) is not None and patience < timeout:
        cause = f"a drain can take {drain}, but the job shrinks {patience}s after a fault, maybe in mid-save"
        fix = "raise faultyScaleDownTimeoutInSeconds above the drain, or lower drain-timeout"
        yield Finding("drain-outlasts-scale-down", "warning", path, cause, fix)


def _check_name(job: Json) -> Iterator[Finding]:
    key = "name" if field(job, "metadata", "name") else "generateName"
    name = field(job, "metadata", key)
    length = len(name) + (0 if key == "name" else _GENERATED_SUFFIX) if isinstance(name, str) else 0
    if length > _LONGEST_NAME:
        cause = f"the name has {length} characters, and the training operator refuses over {_LONGEST_NAME}"
        yield Finding("name-too-long", "warning", ("metadata", key), cause, "shorten it")


def check_queue(job: Json) -> Iterator[Finding]:
    """Task governance applies to every kind of job."""
    if QUEUE_LABEL in mapping(job, "metadata", "labels"):
        return
    namespace, queue = field(job, "metadata", "namespace"), "your LocalQueue"
    if isinstance(namespace, str) and namespace.startswith(GOVERNED_PREFIX):
        queue = quoted(f"{namespace}-localqueue", 80)
        cause = "task governance admits nothing without a queue in this namespace"
        fix = f"set the job's label {QUEUE_LABEL} to {queue}"
        yield Finding("no-queue", "warning", ("metadata", "namespace"), cause, fix)
    for index, group in enumerate(items(job, "spec", "replicaSpecs")):
        if count(field(group, "spares")):
            cause = "spares need Kueue, and the job names no queue, so it fails"
            fix = f"set the job's label {QUEUE_LABEL} to {queue}, or remove spares"
            path = ("spec", "replicaSpecs", index, "spares")
            yield Finding("spares-without-queue", "warning", path, cause, fix)


def _check_clean_up(job: Json) -> Iterator[Finding]:
    path = ("spec", "runPolicy", "cleanPodPolicy")
    policy = field(job, *path)
    if policy == "None":
        cause = "with cleanPodPolicy None, the pods keep their GPUs after the job has ended"
        yield Finding("pods-keep-gpus", "warning", path, cause, "use All, or delete the job when it ends")
    elif isinstance(policy, str) and policy not in _CLEAN_POD_POLICIES:
        cause = f"the training operator has no cleanPodPolicy {quoted(policy, 30)}"
        yield Finding("bad-clean-pod-policy", "warning", path, cause, "use All, OnlyComplete or None")
