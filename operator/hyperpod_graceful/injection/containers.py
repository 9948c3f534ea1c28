"""The containers that an injection adds, and where they keep their files."""

import copy

from hyperpod_graceful.model.names import NAME, SIDECAR, Json
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import pod_files

VOLUME = NAME
MOUNT = {"name": VOLUME, "mountPath": pod_files.POD_ROOT}
PYTHONPATH_SAVER = f"{NAME}-env"
DELIVERY = f"{NAME}-patch"  # only in a pod whose sidecar cannot have hooks; see repair.py
OUR_CONTAINERS = (SIDECAR, PYTHONPATH_SAVER, DELIVERY)
DELIVER = ("hyperpod-graceful-deliver", pod_files.POD_ROOT)

_UID = 65532
_SERVICE_ACCOUNT_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"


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
        security["runAsUser"] = _UID  # runAsNonRoot would refuse the pod's UID 0
    return {
        "name": SIDECAR,
        "image": sidecar.image,
        "imagePullPolicy": sidecar.pull_policy,
        "restartPolicy": "Always",
        "args": ["sidecar"],
        "env": [*env, variable(variables.PORT, _free_port(spec, sidecar.port))],
        # Both hooks only touch files, so they work even if the sidecar's server hangs or has no port.
        "lifecycle": {
            "postStart": {"exec": {"command": list(DELIVER)}},
            "preStop": {"exec": {"command": ["touch", f"{pod_files.POD_STATE}/{pod_files.POD_GOING}"]}},
        },
        "securityContext": security,
        **_mounts_and_resources(spec, sidecar),
    }


def build_pythonpath_saver(spec: Json, sidecar: SidecarSpec, trainer: Json) -> Json:
    """An init container that writes down the trainer's own PYTHONPATH, which ours replaces."""
    copied = ("image", "imagePullPolicy", "envFrom", "securityContext")
    return {
        "name": PYTHONPATH_SAVER,
        **{key: copy.deepcopy(trainer[key]) for key in copied if key in trainer},
        # With the dash, envsubst leaves the variable alone in the output of `inject`.
        "command": ["/bin/sh", "-c", f'printf %s "${{PYTHONPATH-}}" >{pod_files.POD_PYTHONPATH} || true'],
        "env": [copy.deepcopy(entry) for entry in trainer.get("env") or [] if entry["name"] == "PYTHONPATH"],
        **_mounts_and_resources(spec, sidecar),
    }


def link_port(spec: Json, sidecar: SidecarSpec) -> int:
    """The port on which a job's pods talk to each other."""
    return _free_port(spec, _free_port(spec, sidecar.port) + 1)


def _mounts_and_resources(spec: Json, sidecar: SidecarSpec) -> Json:
    # The second mount keeps the service-account token out: Kubernetes adds it only if that path is free.
    mounts = [dict(MOUNT), {"name": VOLUME, "mountPath": _SERVICE_ACCOUNT_PATH, "readOnly": True}]
    if spec.get("resources"):
        return {"volumeMounts": mounts}  # requests of our own could exceed the pod-level resources
    return {"resources": copy.deepcopy(sidecar.resources), "volumeMounts": mounts}


def _free_port(spec: Json, port: int) -> int:
    # We never declare our port: with hostNetwork it would become a hostPort and restrict scheduling.
    containers = [*spec["containers"], *(spec.get("initContainers") or [])]
    taken = {entry.get("containerPort") for item in containers for entry in item.get("ports") or []}
    while port in taken:
        port += 1
    return port
