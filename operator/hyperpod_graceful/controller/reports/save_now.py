"""Asks a job to save now, for its annotation or for a node that HyperPod is about to replace or reboot."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.events import Events, on_job
from hyperpod_graceful.controller.reports import bounds
from hyperpod_graceful.controller.reports.update import Observation
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.model.reports import Report
from hyperpod_graceful.model.settings import CHECKPOINT_REQUEST, SAVE_RESULT
from hyperpod_graceful_patch.log import debug
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import SaveResult
from hyperpod_graceful_patch.protocol.sidecar_link import SaveNow

_TRIES = 5


def requested_id(job: Job) -> str | None:
    return codec.printable(str((job.annotations or {}).get(CHECKPOINT_REQUEST, "")))[:100] or None


def requests(report: Report, seen: Observation, marked_nodes: Mapping[str, str]) -> list[SaveNow]:
    """The requests to save that have no answer yet. A marked node causes one save per attempt."""
    wanted, asked = [], requested_id(seen.job)
    if asked and asked != report.answered_request:
        wanted.append(SaveNow(asked, "a request"))
    can_save = report.protection and report.protection.by not in (None, "handler")
    if can_save and "running" in seen.states:
        for node in sorted({pod.node for pod in seen.pods if pod.node and pod.running} & marked_nodes.keys()):
            why = f"node {node} is marked {marked_nodes[node]}"
            wanted.append(SaveNow(f"node/{node}/{report.attempt_count}", why))
    return [each for each in wanted if each.id not in {result.id for result in report.saves}]


class Saver:
    def __init__(self, sidecars: SidecarClient, events: Events) -> None:
        self.waiting = False  # for a pod's answer
        self._sidecars, self._events = sidecars, events
        self._asked: dict[str, SaveNow] = {}
        self._failures: Counter[str] = Counter()

    async def step(self, report: Report, seen: Observation, wanted: list[SaveNow], pod: Pod | None) -> Report:
        """Takes in the pods' answers, and sends what is still wanted to a training pod."""
        self._asked.update({request.id: request for request in wanted})
        results = {
            each.id: each for answer in seen.pod_reports for each in answer.saves if each.id in self._asked
        }
        for request in wanted:
            debug("job %s is to save: %s", seen.job.name, request)
            if request.id not in results and (refusal := await self._send(request, seen, pod)):
                results[request.id] = SaveResult(request.id, refusal=refusal)
        self.waiting = any(request.id not in results for request in wanted)
        for result in map(bounds.clipped, results.values()):
            self._announce(seen.job, self._asked.pop(result.id), result)
            del self._failures[result.id]
            answered = result.id if result.id == requested_id(seen.job) else report.answered_request
            report = replace(report, saves=(*report.saves, result), answered_request=answered)
        return report

    async def _send(self, request: SaveNow, seen: Observation, pod: Pod | None) -> str | None:
        """Returns why the job cannot save, if it cannot. A pod ignores a request that is repeated."""
        if seen.gone or seen.job.verdict in ("suspended", "completed", "failed"):
            return f"the job is {'deleted' if seen.gone else seen.job.verdict}"
        if pod and await self._sidecars.save_now(pod, request):
            del self._failures[request.id]
            return None
        self._failures[request.id] += 1
        running = [pod for pod in seen.pods if pod.running]
        if running and self._failures[request.id] < _TRIES:
            return None
        if pod:
            return f"the sidecar of pod {pod.name} did not take the request"
        if running and not seen.pod_reports:
            return "no sidecar of the job answers the operator; a NetworkPolicy may be in the way"
        return "the job is not training"

    def _announce(self, job: Job, request: SaveNow, result: SaveResult) -> None:
        if saved := result.checkpoint:
            reason, message = "CheckpointSaved", f"saved step {saved.step} to {saved.path}"
        else:
            reason, message = "CheckpointRefused", f"saved nothing: {result.refusal}"
        annotations = {SAVE_RESULT: json.dumps(codec.to_json(result))}
        message = f"{message} (why: {request.why})"
        background.spawn(self._events.post(on_job(job), reason, message, result.id, not saved, annotations))
