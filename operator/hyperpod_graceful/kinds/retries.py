"""Finds the retry rules under which one eviction fails a job, by the rules of each controller."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyperpod_graceful.command_line.agent_options import MAX_RESTARTS, NNODES
from hyperpod_graceful.command_line.programs import TORCHRUN
from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.model.fields import Path, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding, Level
from hyperpod_graceful.model.names import PREFIX, Json

_DEFAULT_BACKOFF_LIMIT = 6
_DRAINED, _CRASHED = 143, 1  # the exit codes of a pod that we drained, and of a launcher that lost a peer
_FAILS_WITH = {"FailJob": "PodFailurePolicy", "FailIndex": "FailedIndexes"}  # each action's reason
_KEEP_THE_OTHERS = f'set {PREFIX}enabled and {PREFIX}gang to "true", so that they stay'


class Fatal(NamedTuple):
    """A rule under which one eviction is too many."""

    path: Path
    cause: str
    fix: str
    reason: str = "BackoffLimitExceeded"  # that the failed Job would give, which a JobSet's rules match


def as_findings(fatal: Fatal | None, group: Group) -> Iterator[Finding]:
    if fatal:
        level: Level = "error" if group.settings.enabled else "warning"
        cause = f"one eviction fails the job: {fatal.cause}"
        yield Finding("eviction-fails-job", level, fatal.path, cause, fatal.fix)


def of_indexed_job(spec: Json, path: Path, group: Group, pods: int) -> Fatal | None:
    """`spec` is a Job's, at `path`, and `pods` is how many that Job runs at once."""
    others = max(pods - 1, 0) if _others_exit(group) and _spans_pods(group) else 0
    evicted = _matching_rule(spec, _DRAINED if group.settings.enabled else _CRASHED, evicted=True)
    left = _matching_rule(spec, _CRASHED, evicted=False) if others else None
    for match, whose, fix in (
        (evicted, "the evicted pod", "put a rule first that ignores the condition DisruptionTarget"),
        (left, "the other pods, which exit 1", _KEEP_THE_OTHERS),
    ):
        if match and match[1] in _FAILS_WITH:
            place = (*path, "podFailurePolicy", "rules", match[0])
            return Fatal(place, f"this {match[1]} rule matches {whose}", fix, _FAILS_WITH[match[1]])
    own = 0 if evicted and evicted[1] == "Ignore" else 1
    others = 0 if left and left[1] == "Ignore" else others

    if count(spec.get("backoffLimitPerIndex")) == 0 and own + others:
        cause, place = "backoffLimitPerIndex is 0, so no pod is replaced", (*path, "backoffLimitPerIndex")
        return Fatal(place, cause, "raise it to 1 or more", "FailedIndexes")
    default = None if "backoffLimitPerIndex" in spec else _DEFAULT_BACKOFF_LIMIT
    limit, place = count(spec.get("backoffLimit", default)), (*path, "backoffLimit")
    if limit is None:
        return None
    if own > limit:
        return Fatal(place, "backoffLimit is 0, and an evicted pod counts as failed", "raise it to 1 or more")
    # Restarts in place have a count of their own, and for them it is enough to reach the limit.
    in_place = field(group.body, "spec", "restartPolicy") != "Never"
    too_many = others >= max(limit, 1) if in_place else own + others > limit
    return _too_many_exits(place, others, limit) if too_many else None


def restarts_job_set(job_set: Json, part: object, fatal: Fatal) -> bool:
    """Whether the JobSet starts again when a Job of that replicated job fails in this way."""
    policy, action = mapping(job_set, "spec", "failurePolicy"), "RestartJobSet"
    for rule in items(policy, "rules"):
        reasons, targets = items(rule, "onJobFailureReasons"), items(rule, "targetReplicatedJobs")
        if fatal.reason in (reasons or [fatal.reason]) and part in (targets or [part]):
            action = str(field(rule, "action"))
            break
    may_restart = count(policy.get("maxRestarts", 0)) != 0
    return action.endswith("IgnoreMaxRestarts") or (action != "FailJobSet" and may_restart)


def of_pytorch_job(job: Json, group: Group, groups: Sequence[Group]) -> Fatal | None:
    spec, role = mapping(job, "spec"), str(group.path[-2])
    policy, place = (
        field(spec, "pytorchReplicaSpecs", role, "restartPolicy"),
        (*group.path[:-1], "restartPolicy"),
    )
    if policy == "Never":
        return Fatal(place, "under restartPolicy Never, an evicted pod counts as failed", "use OnFailure")

    pods = sum(1 if each.replicas is None else each.replicas for each in groups)
    launcher_restarts = count(mapping(spec, "elasticPolicy").get("maxRestarts", 0)) != 0
    others = max(pods - 1, 0) if _others_exit(group) and not launcher_restarts else 0
    if policy == "ExitCode" and others:
        cause = "the other pods exit 1, which restartPolicy ExitCode does not retry"
        return Fatal(place, cause, f"use OnFailure, or {_KEEP_THE_OTHERS}")
    limit = count(field(spec, "runPolicy", "backoffLimit"))
    if limit is not None and others >= max(limit, 1):
        return _too_many_exits(("spec", "runPolicy", "backoffLimit"), others, limit)
    return None


def _too_many_exits(place: Path, others: int, limit: int) -> Fatal:
    cause = f"every other pod ({others}) then exits too, and backoffLimit is {limit}"
    return Fatal(place, cause, f"raise it above {others}, or {_KEEP_THE_OTHERS}")


def _others_exit(group: Group) -> bool:
    """Whether the manifest shows that a pod's container exits when it loses a peer."""
    launch = group.launch
    if (group.settings.enabled and group.settings.gang) or not launch or launch.launcher != TORCHRUN:
        return False
    restarts = launch.options.values.get(MAX_RESTARTS)
    return launch.options.complete and (restarts is None or count(restarts.text) == 0)


def _spans_pods(group: Group) -> bool:
    """The pods of an indexed Job may each train a model of their own."""
    nodes = group.launch.options.values.get(NNODES) if group.launch else None
    return nodes is not None and count(nodes.text) != 1


def _matching_rule(spec: Json, code: int, evicted: bool) -> tuple[int, str] | None:
    """The index and the action of the first rule of `podFailurePolicy` that matches such a pod."""
    for index, rule in enumerate(items(spec, "podFailurePolicy", "rules")):
        listed = code in items(rule, "onExitCodes", "values")
        by_code = field(rule, "onExitCodes", "operator") == ("In" if listed else "NotIn")
        conditions = [mapping(each) for each in items(rule, "onPodConditions")]
        true_ones = [each.get("type") for each in conditions if each.get("status", "True") == "True"]
        if by_code or (evicted and "DisruptionTarget" in true_ones):
            return index, str(field(rule, "action"))
    return None
