"""Runs every check on a job."""

from collections.abc import Sequence

from hyperpod_graceful.kinds import DEFAULT_KIND, kind_of
from hyperpod_graceful.kinds.hyperpod.job_rules import check_queue
from hyperpod_graceful.lint.annotations import check_annotations
from hyperpod_graceful.lint.checkpointing import check_checkpointing, check_output_folder
from hyperpod_graceful.lint.drain import check_drain
from hyperpod_graceful.lint.groups import read_groups
from hyperpod_graceful.lint.launching import check_launch, check_nodes
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.settings import Annotations, Settings
from hyperpod_graceful_patch.log import debug

_DEFAULTS = Settings()


def check_job(
    job: Json, inherited: Sequence[Annotations] = (), defaults: Settings = _DEFAULTS
) -> list[Finding]:
    """The findings, errors first, for a job of any shape.

    `inherited` holds the namespace's annotations and `defaults` the chart's settings.
    """
    kind = kind_of(job) or DEFAULT_KIND
    groups, elastic = list(read_groups(kind, job, inherited, defaults)), kind.is_elastic(job)
    several_pods = sum(1 if group.replicas is None else group.replicas for group in groups) > 1

    findings = [*check_annotations(job, ()), *kind.check_job(job), *check_queue(job)]
    for group in groups:
        debug("%s starts %s, with %s", group.path, group.launch and group.launch.launcher, group.settings)
        findings += check_annotations(group.child, group.child_path)
        findings += check_annotations(group.body, group.path)
        findings += kind.check_group(job, group, groups)
        findings += check_drain(group, several_pods or elastic, kind.launcher)
        findings += check_checkpointing(group, elastic)
        if not kind.has_agent:
            findings += check_launch(group, kind.ranks_per_pod(job))
            findings += check_nodes(group.launch, set() if elastic else kind.node_counts(group, groups))
            findings += check_output_folder(group)
    # A mistake in a field that the groups share is found once for each group, so repeats are dropped.
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.level != "error")
