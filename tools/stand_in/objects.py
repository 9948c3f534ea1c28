"""What the stand-ins for Kubeflow's and JobSet's controllers have in common."""

import contextlib
from datetime import datetime, timezone

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.names import Json


def owned_by(owner: Json, name: str, labels: Json | None = None, annotations: Json | None = None) -> Json:
    """The metadata of an object that the garbage collector deletes with its owner."""
    theirs = owner["metadata"]
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        key: theirs[key] for key in ("name", "uid")
    }
    return {
        "name": name,
        "namespace": theirs["namespace"],
        "labels": labels or {},
        "annotations": annotations or {},
        "ownerReferences": [{**reference, "controller": True}],
    }


def children(kube: Kube, owner: Json, folder: str) -> dict[str, Json]:
    def is_own(each: Json) -> bool:
        owners = each["metadata"].get("ownerReferences", [])
        return any(reference["uid"] == owner["metadata"]["uid"] for reference in owners)

    return {each["metadata"]["name"]: each for each in kube.get(folder)["items"] if is_own(each)}


def core_folder(owner: Json, plural: str) -> str:
    return f"/api/v1/namespaces/{owner['metadata']['namespace']}/{plural}"


def headless_service(metadata: Json, selector: Json, **spec: object) -> Json:
    spec = {"clusterIP": "None", "selector": selector, **spec}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def create(kube: Kube, folder: str, body: Json) -> None:
    """An earlier object of that name may not have gone yet. The next round then tries again."""
    try:
        kube.send("POST", folder, body)
    except ApiError as error:
        if error.status != 409:
            raise


def delete(kube: Kube, folder: str, body: Json) -> None:
    if "deletionTimestamp" not in body["metadata"]:
        with contextlib.suppress(ApiError):
            kube.send("DELETE", f"{folder}/{body['metadata']['name']}", None)


def set_status(kube: Kube, job: Json, condition: str | None, **fields: object) -> None:
    """Makes `condition` the only one that holds."""
    before = job.get("status", {})
    conditions = [each for each in before.get("conditions", []) if each["type"] == condition]
    if condition and not conditions:
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        conditions = [{"type": condition, "status": "True", "lastTransitionTime": now}]
    if (status := {"conditions": conditions, **fields}) != before:
        path = KINDS[job["kind"]].path(job["metadata"]["namespace"], job["metadata"]["name"])
        kube.patch(f"{path}/status", {"status": status})
