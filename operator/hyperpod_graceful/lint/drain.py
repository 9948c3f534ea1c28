"""Settings that work against the drain."""

from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import INPROCESS
from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.names import PREFIX
from hyperpod_graceful.model.values import quoted, seconds_text


def check_drain(group: Group, several_pods: bool, launcher: str) -> Iterator[Finding]:
    settings = group.settings
    if not settings.enabled:
        return
    options = group.launch.options.values if group.launch else {}

    if settings.drain_timeout and (place := group.annotated.get("drain-timeout")):
        decided = settings.gang or "gang" in group.annotated
        if several_pods and not decided and INPROCESS not in options:
            cause = "only a terminated pod's own ranks drain, so a checkpoint that needs all ranks is lost"
            fix = f'set {PREFIX}gang to "true", or to "false" if each rank saves alone'
            yield Finding("drain-without-gang", "warning", place, cause, fix)
        if settings.drain_timeout > group.drain_seconds:
            cause = (
                f"drain-timeout is cut to the chart's maxDrainTimeout of {seconds_text(group.drain_seconds)}s"
            )
            fix = "lower drain-timeout, or have maxDrainTimeout raised"
            yield Finding("drain-timeout-capped", "warning", place, cause, fix)

    if settings.container and group.container_names and settings.container not in group.container_names:
        cause = f"{PREFIX}container names {quoted(settings.container)}, but the pod has no such container"
        place = group.annotated.get("container", group.path)
        fix = f"name the container that runs {launcher}"
        yield Finding("unknown-container", "warning", place, cause, fix)
