"""Keeps an injected pod able to start, whatever LimitRanges and other webhooks have done to it."""

from collections.abc import Sequence

from hyperpod_graceful.injection import limits
from hyperpod_graceful.injection.containers import DELIVER, DELIVERY, OUR_CONTAINERS
from hyperpod_graceful.injection.pod import Injection, is_injected, withhold_aws_role
from hyperpod_graceful.model.names import SIDECAR, Json
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import pod_files, records

_RAN_BEFORE = f"{pod_files.POD_ROOT}/sidecar-ran"

# No container can ask whether it is a sidecar or a plain init container. But after exit 0 the kubelet
# starts only a sidecar again, so this one exits on its first run and serves from its second.
_SERVE_IF_RESTARTED = (
    f'[ ! -e {_RAN_BEFORE} ] || exec hyperpod-graceful-entrypoint "$@"; touch {_RAN_BEFORE}; '
    f'echo "{records.TAG} another webhook drops restartPolicy, so this container ends its first run: '
    'a sidecar starts again, and a plain init container lets training start"'
)


def repair(pod: Json, ranges: Sequence[Json], counts_restarts: bool = False) -> Injection:
    """A second run changes nothing. `ranges` are the `limits` of the namespace's LimitRanges, and
    `counts_restarts` says that a restart of the sidecar would spend one of the job's retries."""
    if not is_injected(pod):
        return Injection(pod)
    inits = [dict(item) for item in pod["spec"]["initContainers"]]
    pod = {**pod, "metadata": dict(pod["metadata"]), "spec": {**pod["spec"], "initContainers": inits}}
    for item in inits:
        if item["name"] in OUR_CONTAINERS and (fitted := limits.fit(item.get("resources") or {}, ranges)):
            item["resources"] = fitted

    index = [item["name"] for item in inits].index(SIDECAR)
    sidecar = inits[index]
    if not sidecar.get("args"):
        return Injection(pod)  # it already only delivers the patch
    is_native, why = (
        sidecar.get("restartPolicy") == "Always",
        limits.why_no_room(pod["spec"], sidecar, ranges),
    )
    if counts_restarts and not is_native:
        why = "another webhook drops its restartPolicy, and a restart to mend that would spend backoffLimit"
    if why:
        # A plain init container's resources are not added to those of the pod's containers.
        trainer = [entry for entry in sidecar.get("env") or [] if entry["name"] == variables.TRAINER]
        inits[index] = {**_delivery(SIDECAR, sidecar), "env": trainer}
        return Injection(pod, warnings=(f"the pod gets the patch but no sidecar: {why}",))
    if is_native:
        return Injection(pod)

    # That webhook may be called again after us, so the result has to work with or without restartPolicy.
    # The API server refuses hooks on a plain init container.
    sidecar.pop("lifecycle", None)
    sidecar.update(restartPolicy="Always", command=["/bin/sh", "-c", _SERVE_IF_RESTARTED, SIDECAR])
    if DELIVERY not in [item["name"] for item in inits]:
        inits.insert(index, _delivery(DELIVERY, sidecar))
        withhold_aws_role(pod["metadata"], [DELIVERY])
    warning = (
        "another mutating webhook dropped the sidecar's restartPolicy. The pod gets the patch, but may "
        "run with no sidecar. Upgrade that webhook to one that knows Kubernetes 1.29"
    )
    return Injection(pod, warnings=(warning,))


def _delivery(name: str, sidecar: Json) -> Json:
    """A plain init container that does what the sidecar's postStart hook would."""
    copied = (
        "image",
        "imagePullPolicy",
        "securityContext",
        "resources",
        "volumeMounts",
        "terminationMessagePolicy",
    )
    # Init containers run again when the kubelet recreates the pod's sandbox, and the volume stays.
    script = f"rm -f {_RAN_BEFORE}; exec {' '.join(DELIVER)}"
    return {
        "name": name,
        **{key: sidecar[key] for key in copied if key in sidecar},
        "command": ["/bin/sh", "-c", script],
    }
