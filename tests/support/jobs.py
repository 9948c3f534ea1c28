"""Builds the jobs and pods that the cluster tests submit."""

import copy

from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.names import PREFIX
from hyperpod_graceful.model.sidecar import SidecarSpec
from tools import images

WORKER = "/programs/worker.py"
TOGETHER = "/programs/together.py"
QUIET = "--server-log-level=warning"
LONG_GRACE = {"terminationGracePeriodSeconds": 3600}  # a pod that waited it out would fail its test


def ours(**settings):
    return {PREFIX + key.replace("_", "-"): value for key, value in settings.items()}


def agent(*words, ranks=1):
    return ["hyperpodrun", QUIET, f"--nproc_per_node={ranks}", *words]


def template(command=None, annotations=None, spec=None, **container):
    trainer = {
        "name": "trainer",
        "image": images.TRAINING,
        "workingDir": "/shared",
        **({"command": command} if command else {}),
        **container,
    }
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("programs", "shared")]
    trainer["volumeMounts"] = [*mounts, *container.get("volumeMounts", [])]
    return {"metadata": {"annotations": annotations or {}}, "spec": {"containers": [trainer], **(spec or {})}}


def job(pod_template, name="job", replicas=1, spares=0, ranks=1, annotations=None, labels=None, **policy):
    annotations = ours(enabled="true") if annotations is None else annotations
    pod_template = pod_template if annotations else _with_the_sidecars_share(pod_template)
    group = {"name": "pods", "replicas": replicas, "spares": spares, "template": pod_template}
    return {
        "apiVersion": HYPERPOD.api_version,
        "kind": HYPERPOD.name,
        "metadata": {"name": name, "annotations": annotations, "labels": labels or {}},
        "spec": {"nprocPerNode": str(ranks), "replicaSpecs": [group], "runPolicy": policy},
    }


def _with_the_sidecars_share(pod_template):
    """A stock pod that asks for no CPU is BestEffort, and starves beside other tests' injected pods."""
    pod_template = copy.deepcopy(pod_template)
    resources = pod_template["spec"]["containers"][0].setdefault("resources", {})
    resources.setdefault("requests", {}).setdefault(
        "cpu", SidecarSpec(images.OURS).resources["requests"]["cpu"]
    )
    return pod_template


def unattended_job(**options):
    """One for which the stand-in makes no pods."""
    return job(template(agent(WORKER)), labels={"stand-in/ignore": "true"}, **options)


def bare_pod(name="pod", of="job", annotations=None, spec=None, **container):
    """A job's pod that is admitted but never scheduled, unless `spec` says otherwise."""
    trainer = {"name": "trainer", "image": images.TRAINING, "command": ["hyperpodrun"], **container}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "labels": {HYPERPOD.pod_label: of} if of else {},
            "annotations": annotations or {},
        },
        "spec": {"containers": [trainer], "schedulerName": "nobody", **(spec or {})},
    }
