"""A row for each ending of a job's pods, and for each pod that lives."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.names import SIDECAR
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.status.records import JobRecords
from hyperpod_graceful_sidecar import timeline

MOST_LOGS = 8  # each is a round trip through the API server to a kubelet


@dataclass(frozen=True)
class Row:
    pod: str
    rank: int | None = None  # the node rank
    state: str | None = None  # while it lives
    outcome: str | None = None  # once it has ended
    exit: int | None = None
    seconds: float | None = None
    cause: str | None = None
    detail: str = ""


def read_rows(kube: Kube, records: JobRecords, all_logs: bool) -> list[Row]:
    running = [pod for pod in records.pods if pod.injected and pod.running]
    # A pod that is terminating or has been restarted is the likeliest to have news.
    running.sort(key=lambda pod: (not pod.terminating_since, not pod.endings))
    sample = running if all_logs else running[:MOST_LOGS]
    with ThreadPoolExecutor(16) as threads:
        rows = {row.pod: row for row in threads.map(lambda pod: _logged_row(kube, pod), sample)}
    # The others train too if the attempt needs every one of them, and it is still under way.
    attempt = records.report.attempts[-1] if records.report and records.report.attempts else None
    under_way = attempt and not attempt.ended and all(row.state == "running" for row in rows.values())
    if attempt and under_way and attempt.nodes == len(running):
        rows |= {pod.name: Row(pod.name, state="running") for pod in running[len(sample) :]}
    return merge([rows.get(pod.name) or _pod_row(pod) for pod in records.pods], records.endings)


def merge(live: list[Row], endings: list[Ending]) -> list[Row]:
    """Sorts by node rank, with endings before live pods. A restarted pod has a row of each kind."""
    ended = [ended_row(ending) for ending in endings]
    # The report may hold an ending without its log text, so the detail is not compared.
    known = {(row.pod, row.outcome, row.exit, row.seconds) for row in ended}
    rows = [*ended, *(row for row in live if (row.pod, row.outcome, row.exit, row.seconds) not in known)]
    return sorted(rows, key=lambda row: (row.rank is None, row.rank, row.outcome is None))


def ended_row(end: Ending) -> Row:
    return Row(end.pod, end.rank, None, end.outcome, end.exit, end.seconds, end.cause, end.detail)


def _pod_row(pod: Pod) -> Row:
    if not pod.injected:
        return Row(pod.name, state="not-injected", detail="it will end as stock")
    if pod.running:
        return Row(pod.name, state="up", detail="terminating" if pod.terminating_since else "")
    return ended_row(pod.endings[-1]) if pod.endings else Row(pod.name, state="pending")


def _logged_row(kube: Kube, pod: Pod) -> Row:
    """Reads the sidecar's log and not its API: all who run jobs may read logs, and few may reach a port."""
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/log"
    try:
        log = kube.text("GET", path, None, container=SIDECAR, tailLines=100)
    except ApiError as error:
        return Row(pod.name, state="up", detail=f"cannot read the sidecar's log: {error}")
    lines = [line for line in timeline.LINE.finditer(log) if line["word"] in timeline.STATES]
    if not lines:
        return Row(pod.name, state="starting", detail="no agent yet")
    ranks = re.findall(r"node rank (\d+)", log)
    return Row(pod.name, int(ranks[-1]) if ranks else None, lines[-1]["word"], detail=lines[-1]["text"])
