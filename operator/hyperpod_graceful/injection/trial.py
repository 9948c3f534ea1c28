"""The pod and the job with which `doctor` and `helm test` try the webhook."""

from hyperpod_graceful.model.names import JOB_API_VERSION, JOB_KIND, JOB_LABEL, NAME, PREFIX, Json

TRIAL = f"{NAME}-doctor"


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
            "generateName": f"{TRIAL}-",
            "labels": {JOB_LABEL: TRIAL},
            "annotations": {f"{PREFIX}enabled": "true"},
        },
        "spec": {"containers": [{**trainer, "securityContext": security, "resources": resources}]},
    }


def trial_job(pod: Json) -> Json:
    """A job of one such pod, with its labels and annotations."""
    labels = {key: value for key, value in pod["metadata"]["labels"].items() if key != JOB_LABEL}
    group = {"name": "pods", "replicas": 1, "template": {"spec": pod["spec"]}}
    return {
        "apiVersion": JOB_API_VERSION,
        "kind": JOB_KIND,
        "metadata": {**pod["metadata"], "labels": labels},
        "spec": {"nprocPerNode": "1", "replicaSpecs": [group], "runPolicy": {"cleanPodPolicy": "All"}},
    }
