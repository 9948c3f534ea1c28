"""Runs every check on a job."""

from collections.abc import Sequence

from hyperpod_graceful.lint.annotations import check_annotations
from hyperpod_graceful.lint.checkpointing import check_checkpointing
from hyperpod_graceful.lint.counts import check_nodes, check_ranks
from hyperpod_graceful.lint.finding import Finding
from hyperpod_graceful.lint.groups import read_groups
from hyperpod_graceful.lint.hyperpod import check_job_rules, check_pod_rules
from hyperpod_graceful.lint.launcher import check_address, check_launcher
from hyperpod_graceful.lint.timing import check_drain
from hyperpod_graceful.model.fields import field
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.settings import Annotations, Settings

_DEFAULTS = Settings()


def check_job(
    job: Json, inherited: Sequence[Annotations] = (), defaults: Settings = _DEFAULTS
) -> list[Finding]:
    """The findings, errors first, for a job of any shape.

    `inherited` holds the namespace's annotations and `defaults` the chart's settings.
    """
    groups = list(read_groups(job, inherited, defaults))
    replicas = [group.replicas for group in groups]
    pods = None if None in replicas else sum(filter(None, replicas))
    several_pods = sum(1 if number is None else number for number in replicas) > 1
    elastic = bool(field(job, "spec", "elasticPolicy"))

    findings = [*check_annotations(job, ()), *check_job_rules(job)]
    for group in groups:
        findings += check_annotations(group.template, group.path)
        findings += check_pod_rules(job, group)
        findings += check_launcher(group)
        findings += check_address(group)
        findings += check_ranks(job, group)
        findings += check_nodes(job, group, pods)
        findings += check_drain(job, group, several_pods or elastic)
        findings += check_checkpointing(group, elastic)
    # A mistake in a field that the groups share is found once for each group, so repeats are dropped.
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.level != "error")
