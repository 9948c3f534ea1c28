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
        yield Finding(
            "shutdown-timeout-overridden",
            "warning",
            option.path,
            f"--shutdown-timeout is {asked}s, but in a terminated pod the drain kills workers after {drain}",
            f'annotate the job with {PREFIX}drain-timeout: "{asked}"',
        )

    deadline = count(field(job, "spec", "runPolicy", "faultDeadlineSeconds"))
    if deadline and deadline <= timeout:
        yield Finding(
            "fault-deadline-too-short",
            "warning",
            ("spec", "runPolicy", "faultDeadlineSeconds"),
            f"a drain can take {drain}, so the job can pass its fault deadline of {deadline}s and fail",
            "raise faultDeadlineSeconds above the drain plus a restart, or lower drain-timeout",
        )

    if settings.drain_timeout and "drain-timeout" in group.annotated:
        decided = settings.gang or "gang" in group.annotated
        if several_pods and not decided and INPROCESS not in options:
            yield Finding(
                "drain-without-gang",
                "warning",
                group.annotated["drain-timeout"],
                "only a terminated pod's own ranks drain, so a checkpoint that needs all ranks is lost",
                f'set {PREFIX}gang to "true", or to "false" if each rank saves alone',
            )
        if settings.drain_timeout > timeout:
            yield Finding(
                "drain-timeout-capped",
                "warning",
                group.annotated["drain-timeout"],
                f"drain-timeout is cut to the chart's maxDrainTimeout of {drain}",
                "lower drain-timeout, or have maxDrainTimeout raised",
            )

    if settings.container and group.container_names and settings.container not in group.container_names:
        yield Finding(
            "unknown-container",
            "warning",
            group.annotated.get("container", group.path),
            f"{PREFIX}container names {quoted(settings.container)}, but the pod has no such container",
            "name the container that runs hyperpodrun",
        )
