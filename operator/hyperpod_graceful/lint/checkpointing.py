"""What keeps `checkpoint: auto` from protecting a job."""

import posixpath
import re
from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import INPROCESS, Word, script_option
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.model.fields import field, items, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.names import PREFIX
from hyperpod_graceful.model.values import quoted, switch
from hyperpod_graceful_patch.log import ignored

# Volumes of these kinds are read-only, or are deleted with their pod.
_TRANSIENT = {"emptyDir", "ephemeral", "configMap", "secret", "projected", "downwardAPI", "image", "gitRepo"}
# A hostPath may be a shared file system that every node mounts, but not under these folders.
_NODE_LOCAL = ("/dev/", "/proc/", "/sys/", "/tmp/", "/var/", "/opt/dlami/nvme/", "/mnt/k8s-disks/")
_OUTPUT_OPTIONS = ("output-dir", "trainer.default-root-dir")  # of Transformers and of Lightning's CLI
_SAVING_OPTIONS = (
    *_OUTPUT_OPTIONS,
    *("default-root-dir", "out-dir", "save-dir", "ckpt-dir", "checkpoint-dir", "checkpoint-file"),
)


def check_checkpointing(group: Group, elastic: bool) -> Iterator[Finding]:
    settings = group.settings
    if not settings.checkpoint:
        yield from _check_needless_settings(group)
        return
    place = group.annotated.get("checkpoint", group.path)
    if not settings.enabled:
        if place[-2:-1] == ("annotations",):  # a job may well opt out of its namespace's `checkpoint`
            cause = "checkpoint is auto, but this job is not enabled, so nothing is saved"
            yield Finding("checkpoint-not-enabled", "warning", place, cause, f'set {PREFIX}enabled to "true"')
        return

    arguments = group.launch.options.script if group.launch else ()
    if not group.partial:
        yield from _check_storage(group, script_option(arguments, _OUTPUT_OPTIONS))

    if group.launch and (option := group.launch.options.values.get(INPROCESS)):
        cause = "checkpoint: auto saves nothing under --inprocess-restart, which keeps its own state"
        fix = f'set {PREFIX}checkpoint to "off", or drop --inprocess-restart'
        yield Finding("checkpoint-in-process", "warning", option.path, cause, fix)

    if (option := script_option(arguments, ("save-only-model",))) and _is_on(option.text):
        cause = "--save_only_model leaves the optimizer's state out, so training cannot resume exactly"
        yield Finding("checkpoint-model-only", "warning", option.path, cause, "drop --save_only_model")

    if elastic and (option := script_option(arguments, ("deepspeed",))):
        cause = "the job is elastic, but DeepSpeed's ZeRO cannot resume on another number of ranks"
        fix = "drop elasticPolicy, unless the ZeRO stage is 0"
        yield Finding("checkpoint-deepspeed-resize", "warning", option.path, cause, fix)


def check_output_folder(group: Group) -> Iterator[Finding]:
    """For a job that saves by itself. With `checkpoint: auto`, `check_checkpointing` says more."""
    output = script_option(group.launch.options.script, _SAVING_OPTIONS) if group.launch else None
    if (group.settings.enabled and group.settings.checkpoint) or group.partial or not output:
        return
    mounts = _mounts(group)
    is_local = output.text and "://" not in output.text and not re.match(f"[{UNKNOWN}$]", output.text)
    if is_local and (not any(mounts.values()) or _is_outside(output, mounts)):
        folder = quoted(output.text.replace(UNKNOWN, "$..."))
        cause = f"{folder} is on no writable, shared volume, so what is saved there goes with the pod"
        shared = next((path for path in mounts if mounts[path]), None)
        fix = f"put it under {quoted(shared)}" if shared else "mount a shared volume, and put it there"
        yield Finding("output-dies-with-pod", "warning", output.path, cause, fix)


def _check_needless_settings(group: Group) -> Iterator[Finding]:
    for name, cause in group.settings.without_effect.items():
        if "annotations" in (place := group.annotated.get(name, ())):
            fix = f'set {PREFIX}checkpoint to "auto", or remove {name}'
            if name == "checkpoint-every":
                yield Finding("timer-without-checkpoint", "warning", place, cause, fix)
            else:
                yield Finding("on-failure-without-checkpoint", "warning", place, cause, fix)


def _check_storage(group: Group, output: Word | None) -> Iterator[Finding]:
    mounts = _mounts(group)
    if not any(mounts.values()):
        cause = "checkpoint is auto, but the trainer has no writable volume that another node could read"
        fix = "mount a shared volume, such as FSx, and put the output folder on it"
        yield Finding("checkpoint-no-volume", "warning", group.container_path, cause, fix)
    elif output and _is_outside(output, mounts):
        shared = next(path for path in mounts if mounts[path])
        cause = f"the output folder {quoted(output.text)} is on no writable, shared volume"
        fix = f"put it under {quoted(shared)}"
        yield Finding("checkpoint-folder-not-shared", "warning", output.path, cause, fix)


def _is_outside(output: Word, mounts: dict[str, bool]) -> bool:
    """Whether the manifest shows that the folder is on none of the mounts that last."""
    if not output.text.startswith("/") or UNKNOWN in output.text or any("$" in path for path in mounts):
        return False
    folder = _folder(output.text)
    return not mounts.get(max((path for path in mounts if folder.startswith(path)), key=len, default=""))


def _mounts(group: Group) -> dict[str, bool]:
    """For each folder that the trainer mounts, whether a replacement pod may find what was written there."""
    lasting = [field(each, "name") for each in items(group.body, "spec", "volumes") if _lasts(each)]
    return {
        _folder(field(mount, "mountPath")): field(mount, "name") in lasting and not field(mount, "readOnly")
        for mount in items(group.container, "volumeMounts")
    }


def _lasts(volume: object) -> bool:
    sources = {kind: source for kind, source in mapping(volume).items() if kind != "name"}
    if "hostPath" in sources:
        return not _folder(field(volume, "hostPath", "path")).startswith(_NODE_LOCAL)
    return any(kind not in _TRANSIENT and not field(each, "readOnly") for kind, each in sources.items())


def _folder(path: object) -> str:
    """With one slash at its end, so that /data is no prefix of /database."""
    return posixpath.normpath(path if isinstance(path, str) else "").rstrip("/") + "/"


def _is_on(value: str) -> bool:
    try:
        return not value or switch(value)
    except ValueError:
        ignored()
        return False
