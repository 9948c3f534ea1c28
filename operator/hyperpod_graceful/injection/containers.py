"""The containers that an injection adds, and where they keep their files."""

import copy
from dataclasses import dataclass, field

from hyperpod_graceful.model.names import NAME, SIDECAR, Json
from hyperpod_graceful_patch import protocol

VOLUME = NAME
MOUNT = {"name": VOLUME, "mountPath": protocol.POD_ROOT}
RECORDER = f"{NAME}-env"

_UID = 65532
_SERVICE_ACCOUNT_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"


def _small() -> Json:
    # Requests equal limits, so a Guaranteed pod stays Guaranteed and every ratio rule holds.
    return {key: {"cpu": "100m", "memory": "64Mi"} for key in ("requests", "limits")}


@dataclass(frozen=True)
class SidecarSpec:
    """What an installation decides about the sidecar."""

    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    port: int = protocol.DEFAULT_PORT
    resources: Json = field(default_factory=_small)


def variable(name: str, value: object) -> Json:
    return {"name": name, "value": str(value)}


def pod_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def build_sidecar(spec: Json, sidecar: SidecarSpec, env: list[Json]) -> Json:
    security: Json = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    if (spec.get("securityContext") or {}).get("runAsUser") == 0:
        security["runAsUser"] = _UID  # any other UID of the pod's is inherited
    return {
        "name": SIDECAR,
        "image": sidecar.image,
        "imagePullPolicy": sidecar.pull_policy,
        "restartPolicy": "Always",
        "args": ["sidecar"],
        "env": [*env, variable(protocol.PORT, _free_port(spec, sidecar.port))],
        # Both hooks only touch files, so they work while the service hangs or has no port.
        "lifecycle": {
            "postStart": {"exec": {"command": ["hyperpod-graceful-deliver", protocol.POD_ROOT]}},
            "preStop": {"exec": {"command": ["touch", f"{protocol.POD_STATE}/{protocol.POD_GOING}"]}},
        },
        "securityContext": security,
        **_footprint(spec, sidecar),
    }


def build_recorder(spec: Json, sidecar: SidecarSpec, trainer: Json) -> Json:
    """An init container that notes the PYTHONPATH which the trainer would have had without us."""
    kept = ("image", "imagePullPolicy", "envFrom", "securityContext")
    return {
        "name": RECORDER,
        **{key: copy.deepcopy(trainer[key]) for key in kept if key in trainer},
        "command": ["/bin/sh", "-c", f'printf %s "$PYTHONPATH" >{protocol.POD_PYTHONPATH} || true'],
        "env": [copy.deepcopy(entry) for entry in trainer.get("env") or [] if entry["name"] == "PYTHONPATH"],
        **_footprint(spec, sidecar),
    }


def _footprint(spec: Json, sidecar: SidecarSpec) -> Json:
    # Kubernetes mounts the service-account token only where nothing else is mounted.
    mounts = [dict(MOUNT), {"name": VOLUME, "mountPath": _SERVICE_ACCOUNT_PATH, "readOnly": True}]
    if spec.get("resources"):
        return {"volumeMounts": mounts}  # a pod-level budget is shared, and more could exceed it
    return {"resources": copy.deepcopy(sidecar.resources), "volumeMounts": mounts}


def _free_port(spec: Json, port: int) -> int:
    # Ours is never declared: with hostNetwork it would become a hostPort and restrict scheduling.
    containers = [*spec["containers"], *(spec.get("initContainers") or [])]
    taken = {entry.get("containerPort") for item in containers for entry in item.get("ports") or []}
    while port in taken:
        port += 1
    return port
