"""Reads a job's pods. A large job's are megabytes of JSON, so those with no news are read as table rows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hyperpod_graceful.kinds import KINDS, job_of
from hyperpod_graceful.model.jobs import JobKey
from hyperpod_graceful.model.names import INJECTED_LABEL, Json
from hyperpod_graceful.model.pods import Pod, read_pod

Get = Callable[..., Json | None]  # takes a path and a query, and gives None for what cannot be read

LARGE_JOB = 50
MOST_SINGLE_READS = 16
_AS_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1,application/json"


def read_pods(get: Get, job: JobKey, size: int) -> list[Pod]:
    """A pod that was read as a row has only its name, and says that it is injected and running."""
    path, selector = f"/api/v1/namespaces/{job.namespace}/pods", KINDS[job.kind].pod_selector(job.name)

    def whole(selector: str) -> list[Json]:
        return (get(path, labelSelector=selector) or {}).get("items") or []

    def as_pods(bodies: list[Json]) -> list[Pod]:
        return [read_pod(body, job) for body in bodies if job_of(body) == job]

    if size < LARGE_JOB:
        return as_pods(whole(selector))
    table = get(path, labelSelector=f"{selector},{INJECTED_LABEL}", accept=_AS_TABLE, includeObject="None")
    rows = _rows(table or {})
    odd = [row["Name"] for row in rows if not _is_quiet(row)]
    if not rows or len(odd) > MOST_SINGLE_READS:
        return as_pods(whole(selector))
    with ThreadPoolExecutor(8) as threads:
        stock = threads.submit(whole, f"{selector},!{INJECTED_LABEL}")
        bodies = [*filter(None, threads.map(get, (f"{path}/{name}" for name in odd))), *stock.result()]
    quiet = [_quiet_pod(job, row["Name"]) for row in rows if _is_quiet(row)]
    return sorted([*quiet, *as_pods(bodies)], key=lambda pod: pod.name)


def _rows(table: Json) -> list[Json]:
    """The cells of what `kubectl get pods` prints, by their columns' names."""
    names = [column["name"] for column in table.get("columnDefinitions") or ()]
    return [dict(zip(names, row["cells"], strict=False)) for row in table.get("rows") or ()]


def _is_quiet(row: Json) -> bool:
    """Whether the pod is not terminating, and all its containers are in their first run."""
    ready, _, total = str(row.get("Ready")).partition("/")
    return (row.get("Status"), str(row.get("Restarts")), ready) == ("Running", "0", total)


def _quiet_pod(job: JobKey, name: str) -> Pod:
    return Pod(
        *(job.namespace, name, "", job),
        injected=True,
        address=None,
        running=True,
        holds_gpus=0,
        terminating_since=None,
        sidecar_fault=None,
        endings=(),
    )
