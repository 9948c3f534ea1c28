"""Settings that work against the drain."""

from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import INPROCESS, SHUTDOWN_TIMEOUT
from hyperpod_graceful.lint.finding import Finding
from hyperpod_graceful.lint.groups import Group
from hyperpod_graceful.model.fields import count, field
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful.model.values import quoted, seconds_text


def check_drain(job: Json, group: Group, several_pods: bool) -> Iterator[Finding]:
    settings = group.settings
    if not settings.enabled:
        return
    timeout, _ = settings.timing(count(field(group.template, "spec", "terminationGracePeriodSeconds")))
    drain = f"{seconds_text(timeout)}s"
    options = group.launch.options.values if group.launch else {}

    # A shorter --shutdown-timeout does no harm: the drain overrides it.
    option = options.get(SHUTDOWN_TIMEOUT)
    if option and (asked := count(option.text)) and asked > timeout:
        cause = f"--shutdown-timeout is {asked}s, but in a terminated pod the drain kills workers after "
        fix = f'annotate the job with {PREFIX}drain-timeout: "{asked}"'
        yield Finding("shutdown-timeout-overridden", "warning", option.path, cause + drain, fix)

    path = ("spec", "runPolicy", "faultDeadlineSeconds")
    if (deadline := count(field(job, *path))) and deadline <= timeout:
        cause = f"a drain can take {drain}, so the job can pass its fault deadline of {deadline}s and fail"
        fix = "raise faultDeadlineSeconds above the drain plus a restart, or lower drain-timeout"
        yield Finding("fault-deadline-too-short", "warning", path, cause, fix)

    yield from _check_elastic(job, timeout)

    if settings.drain_timeout and (place := group.annotated.get("drain-timeout")):
        decided = settings.gang or "gang" in group.annotated
        if several_pods and not decided and INPROCESS not in options:
            cause = "only a terminated pod's own ranks drain, so a checkpoint that needs all ranks is lost"
            fix = f'set {PREFIX}gang to "true", or to "false" if each rank saves alone'
            yield Finding("drain-without-gang", "warning", place, cause, fix)
        if settings.drain_timeout > timeout:
            cause = f"drain-timeout is cut to the chart's maxDrainTimeout of {drain}"
            fix = "lower drain-timeout, or have maxDrainTimeout raised"
            yield Finding("drain-timeout-capped", "warning", place, cause, fix)

    if settings.container and group.container_names and settings.container not in group.container_names:
        cause = f"{PREFIX}container names {quoted(settings.container)}, but the pod has no such container"
        place = group.annotated.get("container", group.path)
        fix = "name the container that runs hyperpodrun"
        yield Finding("unknown-container", "warning", place, cause, fix)


def _check_elastic(job: Json, timeout: float) -> Iterator[Finding]:
    drain = f"{seconds_text(timeout)}s"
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
