"""`doctor --run`: starts a small pod on each kind of node, to prove that it can pull and run our image."""

import copy
import time
from contextlib import ExitStack

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.doctor.dry_run import DryRun
from hyperpod_graceful.injection.trial import without_job_label
from hyperpod_graceful.model.check_results import CheckFailed, CheckResult
from hyperpod_graceful.model.fields import count, field
from hyperpod_graceful.model.gpus import GPU, NEURON
from hyperpod_graceful.model.names import NAME, SIDECAR, Json
from hyperpod_graceful.model.values import seconds_text
from hyperpod_graceful_patch.log import ignored, suppress
from hyperpod_graceful_patch.protocol import pod_files

_ARCHITECTURE = "kubernetes.io/arch"
_STARTING = ("PodInitializing", "ContainerCreating")
_PERIOD = 0.5


def run(kube: Kube, dry_run: DryRun, timeout: float) -> CheckResult:
    if not dry_run.admitted:
        return CheckResult("skip", "it needs a dry-run pod that was injected; see above")
    deadline = time.monotonic() + timeout
    with ExitStack() as cleanup:
        paths = []
        for architecture in _architectures(kube):
            pod = build_pod(dry_run.trial, dry_run.admitted, architecture, timeout)
            paths.append(f"{dry_run.pods_path}/{_create(kube, dry_run.pods_path, pod)}")
            cleanup.callback(_delete, kube, paths[-1])
        nodes = [_await_success(kube, path, deadline, timeout) for path in paths]
    return CheckResult("ok", f"a pod started our image and received the patch, on {' and '.join(nodes)}")


def build_pod(trial: Json, admitted: Json, architecture: str | None, timeout: float) -> Json:
    """The injected pod, with our image as its trainer. It has no job's label, so no operator counts it."""
    copied = ("initContainers", "containers", "volumes", "imagePullSecrets")
    spec = copy.deepcopy({key: admitted["spec"][key] for key in copied if key in admitted["spec"]})
    sidecar = next(item for item in spec["initContainers"] if item["name"] == SIDECAR)
    trainer = next(item for item in spec["containers"] if item["name"] == "trainer")
    trainer.update(
        image=sidecar["image"],
        imagePullPolicy=sidecar["imagePullPolicy"],
        command=["test", "-r", pod_files.POD_LAUNCHER],
    )
    spec.update(
        restartPolicy="Never",
        activeDeadlineSeconds=int(timeout) + 60,  # in case this command is killed
        terminationGracePeriodSeconds=5,
        tolerations=[{"key": key, "operator": "Exists"} for key in (GPU, NEURON)],
        nodeSelector={_ARCHITECTURE: architecture} if architecture else {},
    )
    labels = without_job_label(trial)["labels"]
    metadata = {"generateName": trial["metadata"]["generateName"], "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def failure(pod: Json) -> str | None:
    """Why the pod will not succeed, once that shows."""
    status = pod.get("status") or {}
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        waiting, ended = (container.get("state", {}).get(key) for key in ("waiting", "terminated"))
        # A repaired sidecar ends its first run with exit 0, and may then wait for its restart.
        on_purpose = not container.get("restartCount") and _exit_code(container, "lastState") == 0
        if waiting and waiting.get("reason") not in _STARTING and not on_purpose:
            return f"container {container['name']}: {waiting.get('reason')}: {waiting.get('message', '')}"
        if ended and ended["exitCode"]:
            why = ended.get("message") or ended.get("reason")
            return f"container {container['name']} exited with code {ended['exitCode']}: {why}"
    return status.get("message", "it failed") if status.get("phase") == "Failed" else None


def _exit_code(container: Json, state: str) -> int | None:
    return count(field(container, state, "terminated", "exitCode"))


def _architectures(kube: Kube) -> list[str | None]:
    """Those of the cluster's nodes, or None for any node if the user may not list them."""
    try:
        nodes = kube.get("/api/v1/nodes", 30)["items"]
    except ApiError:
        ignored()
        return [None]
    usable = [node["metadata"].get("labels") or {} for node in nodes if not node["spec"].get("unschedulable")]
    return [*sorted({labels[_ARCHITECTURE] for labels in usable if _ARCHITECTURE in labels})] or [None]


def _create(kube: Kube, path: str, pod: Json) -> str:
    try:
        name: str = kube.send("POST", path, pod, 40)["metadata"]["name"]
    except ApiError as error:
        raise CheckFailed(f"the pod was refused: {error}", "try another namespace, with -n") from None
    return name


def _await_success(kube: Kube, path: str, deadline: float, timeout: float) -> str:
    """The node that it ran on."""
    while True:
        pod = kube.get(path)
        status, architecture = pod["status"], pod["spec"].get("nodeSelector", {}).get(_ARCHITECTURE)
        node = f"node {pod['spec'].get('nodeName')}" + (f" ({architecture})" if architecture else "")
        trainers = [each for each in status.get("containerStatuses", []) if each["name"] == "trainer"]
        if trainers and _exit_code(trainers[0], "state") == 0:
            return node
        if why := failure(pod):
            fix = (
                "check the chart's image and sidecar.imagePullSecrets, and that the image is built for this "
                "architecture (`make deploy PLATFORM=linux/amd64,linux/arm64`)"
            )
            raise CheckFailed(f"on {node}, {' '.join(why.split())}", fix)
        if time.monotonic() > deadline:
            unmet = [each for each in status.get("conditions", []) if each["status"] == "False"]
            why = "; ".join(dict.fromkeys(filter(None, (each.get("message") for each in unmet))))
            fix = f"see the namespace's Events, or give more time with `{NAME} doctor --run --timeout`"
            raise CheckFailed(f"the pod had not run after {seconds_text(timeout)}s: {why or 'pending'}", fix)
        time.sleep(_PERIOD)


def _delete(kube: Kube, path: str) -> None:
    with suppress(ApiError):  # a pod that stays has ended, or will at its deadline
        kube.send("DELETE", path, None)
