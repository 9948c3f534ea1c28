"""The pod with which `doctor` and `helm test` try the webhook."""

from hyperpod_graceful.model.names import JOB_LABEL, NAME, PREFIX, Json


def trial_pod() -> Json:
    """A pod that meets the restricted Pod Security Standard, and has the resources that a quota demands."""
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    resources = {kind: {"cpu": "100m", "memory": "128Mi"} for kind in ("requests", "limits")}
    trainer = {"name": "trainer", "image": "never-pulled", "command": ["hyperpodrun"]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": f"{NAME}-doctor-",
            "labels": {JOB_LABEL: f"{NAME}-doctor"},
            "annotations": {f"{PREFIX}enabled": "true"},
        },
        "spec": {"containers": [{**trainer, "securityContext": security, "resources": resources}]},
    }
