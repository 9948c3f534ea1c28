"""`status`: how each pod of a job is doing, from its sidecar's log, or how it ended, from the Events."""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.endings import Ending, stored
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import JOB_KIND, JOB_LABEL, NAME, SIDECAR, Json, job_path
from hyperpod_graceful.model.pods import Pod, read_pod
from hyperpod_graceful.model.values import quoted
from hyperpod_graceful_sidecar import timeline


@dataclass(frozen=True)
class Row:
    pod: str
    rank: int | None = None
    state: str | None = None  # while it lives
    outcome: str | None = None  # once it has ended
    exit: int | None = None
    seconds: float | None = None
    cause: str | None = None
    detail: str = ""


def main(args: argparse.Namespace) -> int:
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", args.job):
        raise InputError(f"{quoted(args.job)} is not the name of a job")
    kube = Kube.from_kubeconfig(args.context, args.namespace, args.kubeconfig)
    base = f"/api/v1/namespaces/{kube.namespace}"
    try:
        job = kube.find(job_path(kube.namespace, args.job))
        pods = kube.get(f"{base}/pods", 60, labelSelector=f"{JOB_LABEL}={args.job}")["items"]
        about = f"involvedObject.kind={JOB_KIND},involvedObject.name={args.job},source={NAME}"
        events = of_latest_run(kube.get(f"{base}/events", 60, fieldSelector=about)["items"], job)
    except ApiError as error:
        print(f"{NAME}: {error}", file=sys.stderr)
        return 1
    if not (job or pods or events):
        raise InputError(
            f"no job {args.job} in namespace {kube.namespace}, and no Events of one (they last an hour)"
        )

    with ThreadPoolExecutor(16) as threads:
        live = list(threads.map(lambda pod: _live_row(kube, read_pod(pod)), pods))
    rows = merge(live, [ending for event in events for ending in stored(event)])
    warnings = [event["message"] for event in events if not stored(event)]
    if args.output == "json":
        report = {"job": args.job, "namespace": kube.namespace, "exists": job is not None}
        print(json.dumps({**report, "pods": [asdict(row) for row in rows], "warnings": warnings}, indent=2))
    else:
        print(table(rows) if rows else "The job has no pods, and none has ended.")
        for warning in warnings:
            print(f"Warning: {warning}")
    return 0


def of_latest_run(events: list[Json], job: Json | None) -> list[Json]:
    """A name can be used again, and the Events of the earlier job are still there."""
    known = [event for event in events if event["involvedObject"].get("uid")]
    newest: Json = max(known, key=lambda event: event["firstTimestamp"], default={"involvedObject": {}})
    uid = job["metadata"]["uid"] if job else newest["involvedObject"].get("uid")
    return [event for event in events if event["involvedObject"].get("uid") in (uid, None)]


def merge(live: list[Row], endings: list[Ending]) -> list[Row]:
    """Every ending in order, then what lives. A pod that was restarted or replaced can be both."""
    ended = [ended_row(ending) for ending in sorted(endings, key=lambda ending: ending.at)]
    rows = [*ended, *(row for row in live if row not in ended)]
    return sorted(rows, key=lambda row: (row.rank is None, row.rank, row.outcome is None))


def ended_row(end: Ending) -> Row:
    return Row(end.pod, end.rank, None, end.outcome, end.exit, end.seconds, end.cause, end.detail)


def row_from_timeline(pod: str, log: str) -> Row:
    lines = [line for line in timeline.LINE.finditer(log) if line["word"] in timeline.STATES]
    if not lines:
        return Row(pod, state="starting", detail="no agent yet")
    ranks = re.findall(r"node rank (\d+)", log)
    return Row(pod, int(ranks[-1]) if ranks else None, lines[-1]["word"], detail=lines[-1]["text"])


def table(rows: list[Row]) -> str:
    lines = [["POD", "RANK", "STATE", "EXIT", "DRAIN", "CAUSE"]]
    for row in rows:
        drain = None if row.seconds is None else f"{row.seconds:.1f}s"
        cause = f"{row.detail} (on {row.cause})" if row.cause else row.detail
        cells = (row.pod, row.rank, row.outcome or row.state, row.exit, drain, cause)
        lines.append(["-" if cell is None else str(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _live_row(kube: Kube, pod: Pod) -> Row:
    if not pod.injected:
        return Row(pod.name, state="not-injected", detail="it will end as stock")
    if not pod.running:
        return ended_row(pod.endings[-1]) if pod.endings else Row(pod.name, state="pending")
    # The log, because everyone who runs jobs may read it, and few may reach a pod's port.
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/log"
    try:
        return row_from_timeline(pod.name, kube.text("GET", path, None, container=SIDECAR, tailLines=100))
    except ApiError as error:
        return Row(pod.name, state="up", detail=f"cannot read the sidecar's log: {error}")
