"""Injects a pod, for both the webhook and `inject`. It does no I/O, and a second run changes nothing."""

import copy
import re
from dataclasses import dataclass

from hyperpod_graceful.command_line.address import stated_address
from hyperpod_graceful.injection import containers
from hyperpod_graceful.injection.containers import pod_field, variable
from hyperpod_graceful.kinds import DEFAULT_KIND
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.kinds.retries import KILLED
from hyperpod_graceful.model.names import INJECTED_LABEL, KIND_LABEL, PREFIX, SIDECAR, Json
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful.model.values import quoted, seconds_text
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import pod_files

SKIPS = {
    "not-enabled": "no annotation turns it on",
    "already-injected": "it already has the sidecar",
    "name-taken": f"it already uses the name {SIDECAR} or the path {pod_files.POD_ROOT}",
    "sidecar-cannot-start": "the sidecar could not start in another pod of its job",
}

# $0 is the path of our entrypoint. If the sidecar could not deliver it, the user's command still runs.
_ENTRYPOINT_SCRIPT = (
    '[ -r "$0" ] && . "$0"; '
    'echo "[hyperpod-graceful] the patch was not delivered; running as stock" >&2; exec "$@"'
)
ENTRYPOINT = ["/bin/sh", "-c", _ENTRYPOINT_SCRIPT, pod_files.POD_LAUNCHER]
_HOOK = ["/bin/sh", "-c", '[ -r "$0" ] && . "$0"; exec "$@"', f"{pod_files.POD_PATCH}/prestop.sh"]
_HTTP_HOOK_SECONDS = 5.0
# The kubelet expands $(NAME) in a value, and reads $$ as $. It leaves $NAME and ${NAME} alone, and so do
# we: in the output of `inject` they may be meant for envsubst.
_EXPANDED_DOLLAR = re.compile(r"\$(?![A-Za-z_{])")


@dataclass(frozen=True)
class Injection:
    pod: Json  # the input itself, if it was skipped
    skipped: str | None = None  # a key of SKIPS
    warnings: tuple[str, ...] = ()


def inject(
    pod: Json,
    settings: Settings,
    sidecar: SidecarSpec,
    token: str | None = None,
    *,
    kind: Kind = DEFAULT_KIND,
    run_id: str | None = None,
    job_uid: str | None = None,
    link_secret: str | None = None,
    favours_sigkill: bool = False,
    log_text: bool = True,
) -> Injection:
    """Injects a pod or a pod template.

    Without a `token`, the sidecar takes the pod's UID as its token. The run id is that of the settings,
    else `run_id`, else `job_uid`. The job link's secret is the container's own, else `link_secret`, else
    `job_uid`. For `favours_sigkill`, see `Kind`. `log_text` lets the kubelet copy the log's end into the
    pod's status.
    """
    if is_injected(pod):
        return Injection(pod, "already-injected")
    if not settings.enabled:
        return Injection(pod, "not-enabled")
    if _name_taken(pod["spec"]):
        return Injection(pod, "name-taken", (f"the pod is not injected: {SKIPS['name-taken']}",))

    # Copy only what changes: a deep copy of the pod would take longer than the rest of the injection.
    spec = {**pod["spec"], "containers": list(pod["spec"]["containers"])}
    pod = {**pod, "spec": spec}
    index = spec["containers"].index(training_container(kind, spec, settings.container))
    trainer = spec["containers"][index] = copy.deepcopy(spec["containers"][index])
    warnings = []
    if settings.container not in (None, trainer["name"]):
        asked = quoted(settings.container)
        warnings.append(f"{PREFIX}container: there is no container {asked}; using {trainer['name']}")

    timeout, grace = settings.timing(spec.get("terminationGracePeriodSeconds"))
    if settings.drain_timeout is not None or settings.checkpoint:
        spec["terminationGracePeriodSeconds"] = grace
    env = _sidecar_env(trainer, timeout, token)
    if not kind.has_agent:
        env.append(variable(variables.PARENT, variables.ALWAYS))
        _set_env(trainer, variable(variables.PARENT, variables.ALWAYS))
    _configure_link(trainer, containers.link_port(spec, sidecar), link_secret or job_uid)
    if favours_sigkill:
        _set_env(trainer, variable(variables.TIMED_OUT_EXIT, KILLED))
    added = [containers.build_sidecar(spec, sidecar, env)]
    if trainer.get("command"):
        trainer["command"] = [*ENTRYPOINT, *trainer["command"]]
    else:
        if not _extend_literal_pythonpath(trainer):
            added.insert(0, containers.build_pythonpath_saver(spec, sidecar, trainer))
            _set_env(trainer, variable("PYTHONPATH", f"{pod_files.POD_BOOT}:{pod_files.POD_PYTHONPATH}"))
        warnings += _drain_in_pre_stop(trainer)
    _configure_patch(trainer, settings, timeout, settings.run_id or run_id or job_uid, job_uid)
    if log_text:
        # A command that fails before the agent, or a wrong architecture, shows only in the log.
        for container in (trainer, added[-1]):
            container["terminationMessagePolicy"] = "FallbackToLogsOnError"

    _append(trainer, "volumeMounts", [dict(containers.MOUNT)])
    _append(spec, "initContainers", added)
    _append(spec, "volumes", [{"name": containers.VOLUME, "emptyDir": {"medium": "Memory"}}])
    secrets = [{"name": name} for name in sidecar.pull_secrets]
    _append(spec, "imagePullSecrets", [s for s in secrets if s not in (spec.get("imagePullSecrets") or [])])
    _add_metadata(pod, kind, trainer, added)
    return Injection(pod, None, tuple(warnings))


def is_injected(pod: Json) -> bool:
    return any(item.get("name") == SIDECAR for item in pod["spec"].get("initContainers") or [])


def training_container(kind: Kind, spec: Json, name: str | None = None) -> Json:
    """The container with that name, else the one that the kind takes for its trainer, else the first."""
    candidates: list[Json] = spec["containers"]
    named = [item for item in candidates if name and item.get("name") == name]
    return (named or list(filter(kind.is_trainer, candidates)) or candidates)[0]


def withhold_aws_role(metadata: Json, names: list[str]) -> None:
    """EKS gives the pod's AWS role to every container that this annotation does not list."""
    key, annotations = "eks.amazonaws.com/skip-containers", metadata.get("annotations") or {}
    metadata["annotations"] = {**annotations, key: ",".join(filter(None, [annotations.get(key), *names]))}


def _name_taken(spec: Json) -> bool:
    named = [*spec["containers"], *(spec.get("initContainers") or []), *(spec.get("volumes") or [])]
    mounts = [mount for item in spec["containers"] for mount in item.get("volumeMounts") or []]
    return any(item.get("name") in containers.OUR_CONTAINERS for item in named) or any(
        f"{mount.get('mountPath')}/".startswith(f"{pod_files.POD_ROOT}/") for mount in mounts
    )


def _pre_stop(container: Json) -> Json:
    return (container.get("lifecycle") or {}).get("preStop") or {}


def _sidecar_env(trainer: Json, timeout: float, token: str | None) -> list[Json]:
    env = [
        pod_field(variables.HOST, "status.podIP"),
        variable(variables.TOKEN, token) if token else pod_field(variables.TOKEN, "metadata.uid"),
        variable(variables.TRAINER, trainer["name"]),
    ]
    if (port := stated_address(trainer)[1]) and port < 2**16:
        env.append(variable(variables.AGENT_PORT, port))
    # The drain must wait for the user's preStop hook, so SIGTERM or our own hook starts it. With an HTTP
    # hook and no command we can rely on neither, so the sidecar starts it after a short wait.
    if hook := _pre_stop(trainer):
        no_other_trigger = "httpGet" in hook and not trainer.get("command")
        wait = seconds_text(min(_HTTP_HOOK_SECONDS, timeout / 2)) if no_other_trigger else variables.NEVER
        env.append(variable(variables.DRAIN_AFTER, wait))
    return env


def _configure_link(trainer: Json, port: int, secret: str | None) -> None:
    _set_env(trainer, variable(variables.LINK_PORT, port))
    if secret and all(entry["name"] != variables.LINK_SECRET for entry in trainer["env"]):
        _set_env(trainer, variable(variables.LINK_SECRET, secret))


def _configure_patch(
    trainer: Json, settings: Settings, timeout: float, run_id: str | None, job_uid: str | None
) -> None:
    texts = {
        variables.STATE: pod_files.POD_STATE,
        variables.DRAIN_TIMEOUT: seconds_text(timeout),
        variables.DRAIN_SIGNAL: settings.drain_signal,
        variables.GANG: str(settings.gang).lower(),
        variables.STAY_TIMEOUT: seconds_text(settings.stay_timeout) if settings.stay_timeout else None,
        variables.RECORD: trainer.get("terminationMessagePath") or "/dev/termination-log",
        variables.CHECKPOINT: "auto" if settings.checkpoint else "off",
        variables.CHECKPOINT_EVERY: settings.timer,
        variables.CHECKPOINT_ON_FAILURE: "true"
        if settings.checkpoint and settings.checkpoint_on_failure
        else None,
        variables.RUN_ID: run_id,
        variables.JOB: job_uid if settings.checkpoint else None,
    }
    for name, text in texts.items():
        if text:
            _set_env(trainer, variable(name, _EXPANDED_DOLLAR.sub("$$", text)))
    _set_env(trainer, pod_field(variables.POD_NAME, "metadata.name"))


def _extend_literal_pythonpath(trainer: Json) -> bool:
    entries = [entry for entry in trainer.get("env") or [] if entry["name"] == "PYTHONPATH"]
    if not entries or entries[-1].get("valueFrom"):
        return False
    entries[-1]["value"] = ":".join(filter(None, [pod_files.POD_BOOT, entries[-1].get("value")]))
    return True


def _drain_in_pre_stop(trainer: Json) -> list[str]:
    """The image's entrypoint may drop SIGTERM or die of it, so a preStop hook drains before it is sent."""
    hook = _pre_stop(trainer)
    if "httpGet" in hook:
        return [
            f"container {trainer['name']} has an HTTP preStop hook and no command, so the drain cannot "
            f"follow the hook: it starts within {_HTTP_HOOK_SECONDS:g}s. Set a command to avoid this"
        ]
    theirs = (hook.get("exec") or {}).get("command") or []
    if hook.get("sleep"):
        theirs = ["sleep", str(hook["sleep"]["seconds"])]
    ours = {"exec": {"command": [*_HOOK, *theirs]}}
    trainer["lifecycle"] = {**(trainer.get("lifecycle") or {}), "preStop": ours}
    return []


def _add_metadata(pod: Json, kind: Kind, trainer: Json, added: list[Json]) -> None:
    metadata = pod["metadata"] = dict(pod.get("metadata") or {})
    metadata["labels"] = {**(metadata.get("labels") or {}), INJECTED_LABEL: "true"}
    if kind.made_of:
        metadata["labels"][KIND_LABEL] = kind.name
    annotations = metadata["annotations"] = dict(metadata.get("annotations") or {})
    annotations.setdefault("kubectl.kubernetes.io/default-container", trainer["name"])
    withhold_aws_role(metadata, [item["name"] for item in added])


def _set_env(container: Json, entry: Json) -> None:
    """Replaces an existing entry where it stands, since later entries may refer to it with $(NAME)."""
    env = container["env"] = container.get("env") or []
    places = [index for index, other in enumerate(env) if other["name"] == entry["name"]]
    if places:
        env[places[-1]] = entry
    else:
        env.append(entry)


def _append(owner: Json, key: str, items: list[Json]) -> None:
    if items:
        owner[key] = [*(owner.get(key) or []), *items]
