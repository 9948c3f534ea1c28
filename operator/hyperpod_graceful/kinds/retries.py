"""Reads a job's retry rules as its controller does: above all, whether one eviction would fail the job."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyperpod_graceful.command_line.agent_options import MAX_RESTARTS, NNODES
from hyperpod_graceful.command_line.programs import TORCHRUN
from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.model.fields import Path, count, field, items, mapping
from hyperpod_graceful.model.findings import Finding, Level
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful_patch.log import ignored

KILLED, _TIMED_OUT = 137, 124  # the exit codes of a pod that saved for too long, without us and with us

_DEFAULT_BACKOFF_LIMIT = 6
_DRAINED, _CRASHED = 143, 1  # the exit codes of a pod that we drained, and of a launcher that lost a peer
_HARSHNESS = {"Ignore": 0, "Count": 1, "FailIndex": 2, "FailJob": 3}  # of podFailurePolicy's actions
_FAILED_INDEXES = ("FailedIndexes", "Job has failed indexes")
_MOST_PATTERNS = 20
_KEEP_THE_OTHERS = f'set {PREFIX}enabled and {PREFIX}gang to "true", so that they stay'


class PodRule(NamedTuple):
    """The rule of `podFailurePolicy` that matches a pod."""

    place: int | None  # None if no rule does
    action: str = "Count"
    by_code: bool = False  # otherwise by the pod's condition


class FatalRule(NamedTuple):
    """A rule under which one eviction is too many."""

    path: Path
    cause: str
    fix: str
    # What Kubernetes would say of the failed Job, which a JobSet's rules match.
    reason: str = "BackoffLimitExceeded"
    message: str = "Job has reached the specified backoff limit"


def as_findings(fatal: FatalRule | None, group: Group) -> Iterator[Finding]:
    if fatal:
        level: Level = "error" if group.settings.enabled else "warning"
        cause = f"one eviction fails the job: {fatal.cause}"
        yield Finding("eviction-fails-job", level, fatal.path, cause, fatal.fix)


def of_batch_job(spec: Json, path: Path, group: Group, pods: int) -> FatalRule | None:
    """`spec` is a Job's, at `path`, and `pods` is how many that Job runs at once."""
    others = max(pods - 1, 0) if _others_exit(group) and _spans_pods(group) else 0
    own_code = _DRAINED if group.settings.enabled else _CRASHED
    evicted = _matching_rule(spec, own_code, evicted=True)
    left = _matching_rule(spec, _CRASHED, evicted=False) if others else PodRule(None)
    for rule, code, whose, fix in (
        (
            evicted,
            own_code,
            "the evicted pod",
            "put a rule first that ignores the condition DisruptionTarget",
        ),
        (left, _CRASHED, "the other pods, which exit 1", _KEEP_THE_OTHERS),
    ):
        if rule.place is not None and rule.action in ("FailJob", "FailIndex"):
            place, cause = (
                (*path, "podFailurePolicy", "rules", rule.place),
                f"this {rule.action} rule matches {whose}",
            )
            return FatalRule(place, cause, fix, *_job_failure(rule, code, group))
    own = 0 if evicted.action == "Ignore" else 1
    others = 0 if left.action == "Ignore" else others

    if count(spec.get("backoffLimitPerIndex")) == 0 and own + others:
        cause, place = "backoffLimitPerIndex is 0, so no pod is replaced", (*path, "backoffLimitPerIndex")
        return FatalRule(place, cause, "raise it to 1 or more", *_FAILED_INDEXES)
    default = None if "backoffLimitPerIndex" in spec else _DEFAULT_BACKOFF_LIMIT
    limit, place = count(spec.get("backoffLimit", default)), (*path, "backoffLimit")
    if limit is None:
        return None
    if own > limit:
        return FatalRule(
            place, "backoffLimit is 0, and an evicted pod counts as failed", "raise it to 1 or more"
        )
    # Restarts in place have a count of their own, and for them it is enough to reach the limit.
    in_place = field(group.body, "spec", "restartPolicy") != "Never"
    too_many = others >= max(limit, 1) if in_place else own + others > limit
    return _too_many_exits(place, others, limit) if too_many else None


def favours_sigkill(spec: Json, restartable: bool = False) -> bool:
    """`spec` is a Job's. `restartable` means that a JobSet's rules may answer FailJob with a restart."""
    if any(
        _TIMED_OUT in items(each, "onExitCodes", "values")
        for each in items(spec, "podFailurePolicy", "rules")
    ):
        return False  # The job's owner knows our code, and has decided what it does.
    for evicted in (True, False):
        killed, timed_out = (_matching_rule(spec, code, evicted) for code in (KILLED, _TIMED_OUT))
        harshness = [_HARSHNESS.get(rule.action, 1) for rule in (killed, timed_out)]
        if harshness[0] < harshness[1] or (
            restartable and killed.action == "FailJob" and killed != timed_out
        ):
            return True
    return False


def restarts_job_set(job_set: Json, part: object, fatal: FatalRule) -> bool:
    """Whether the JobSet starts again when a Job of that replicated job fails in this way."""
    policy, action, patterns = mapping(job_set, "spec", "failurePolicy"), "RestartJobSet", 0
    for rule in items(policy, "rules"):
        reasons, targets = items(rule, "onJobFailureReasons"), items(rule, "targetReplicatedJobs")
        if fatal.reason not in (reasons or [fatal.reason]) or part not in (targets or [part]):
            continue
        own = items(rule, "onJobFailureMessagePatterns")
        if (patterns := patterns + len(own)) > _MOST_PATTERNS or not all(map(_is_simple_pattern, own)):
            return True  # We cannot tell which rule holds, so we raise no alarm.
        if not own or any(re.search(pattern, fatal.message) for pattern in own):
            action = str(field(rule, "action"))
            break
    may_restart = count(policy.get("maxRestarts", 0)) != 0
    return action.endswith("IgnoreMaxRestarts") or (action != "FailJobSet" and may_restart)


def of_pytorch_job(job: Json, group: Group, groups: Sequence[Group]) -> FatalRule | None:
    spec, role = mapping(job, "spec"), str(group.path[-2])
    policy, place = (
        field(spec, "pytorchReplicaSpecs", role, "restartPolicy"),
        (*group.path[:-1], "restartPolicy"),
    )
    if policy == "Never":
        return FatalRule(place, "under restartPolicy Never, an evicted pod counts as failed", "use OnFailure")

    pods = sum(1 if each.replicas is None else each.replicas for each in groups)
    launcher_restarts = count(mapping(spec, "elasticPolicy").get("maxRestarts", 0)) != 0
    others = max(pods - 1, 0) if _others_exit(group) and not launcher_restarts else 0
    if policy == "ExitCode" and others:
        cause = "the other pods exit 1, which restartPolicy ExitCode does not retry"
        return FatalRule(place, cause, f"use OnFailure, or {_KEEP_THE_OTHERS}")
    limit = count(field(spec, "runPolicy", "backoffLimit"))
    if limit is not None and others >= max(limit, 1):
        return _too_many_exits(("spec", "runPolicy", "backoffLimit"), others, limit)
    return None


def _too_many_exits(place: Path, others: int, limit: int) -> FatalRule:
    cause = f"every other pod ({others}) then exits too, and backoffLimit is {limit}"
    return FatalRule(place, cause, f"raise it above {others}, or {_KEEP_THE_OTHERS}")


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


def _matching_rule(spec: Json, code: int, evicted: bool) -> PodRule:
    for index, rule in enumerate(items(spec, "podFailurePolicy", "rules")):
        listed = code in items(rule, "onExitCodes", "values")
        by_code = field(rule, "onExitCodes", "operator") == ("In" if listed else "NotIn")
        conditions = [mapping(each) for each in items(rule, "onPodConditions")]
        true_ones = [each.get("type") for each in conditions if each.get("status", "True") == "True"]
        if by_code or (evicted and "DisruptionTarget" in true_ones):
            return PodRule(index, str(field(rule, "action")), by_code)
    return PodRule(None)


def _job_failure(rule: PodRule, code: int, group: Group) -> tuple[str, str]:
    """The reason and the message that Kubernetes gives a Job which this rule fails."""
    if rule.action == "FailIndex":
        return _FAILED_INDEXES
    what = "Pod team/pod has condition DisruptionTarget"
    if rule.by_code:
        what = (
            f"Container {str(group.container.get('name'))[:63]} for pod team/pod failed with exit code {code}"
        )
    return "PodFailurePolicy", f"{what} matching FailJob rule at index {rule.place}"


def _is_simple_pattern(pattern: object) -> bool:
    """JobSet's patterns are Go's, which always match quickly. Python's can take for ever, and would stall
    the webhook, so we try only short ones that have few repeats and mean the same in both languages."""
    text = pattern if isinstance(pattern, str) and len(pattern) <= 200 else "("
    repeats, choices = len(re.findall("[*+?{]", text)), text.count("|")
    if re.search(r"\)[*+?{]|\[:|\[\[", text) or repeats + bool(choices) > 3 or choices > 5:
        return False
    try:
        re.compile(text)
    except (re.error, OverflowError):
        ignored()
        return False
    return True
