"""The pod with which `doctor` and `helm test` try the webhook."""

from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.model.names import NAME, PREFIX, Json

TRIAL = f"{NAME}-doctor"


def trial_pod(kind: Kind) -> Json:
    """A pod that meets the restricted Pod Security Standard, and has the resources that a quota demands."""
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    resources = {key: {"cpu": "100m", "memory": "128Mi"} for key in ("requests", "limits")}
    trainer = {"name": "trainer", "image": "never-pulled", "command": [kind.launcher]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": f"{TRIAL}-",
            "labels": kind.pod_labels(TRIAL),
            "annotations": {f"{PREFIX}enabled": "true"},
        },
        "spec": {"containers": [{**trainer, "securityContext": security, "resources": resources}]},
    }


def without_job_label(pod: Json) -> Json:
    """The trial pod's metadata, for an object that is not one of a job's pods."""
    of_jobs = {key for kind in KINDS.values() for key in kind.pod_labels(TRIAL)}
    labels = {key: value for key, value in pod["metadata"]["labels"].items() if key not in of_jobs}
    return {**pod["metadata"], "labels": labels}
