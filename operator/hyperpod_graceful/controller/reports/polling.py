"""Asks a few of a job's pods for their reports, however many it has."""

import asyncio

from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.protocol.records import AttemptReport, PodReport

_PODS_PER_ROUND = 3


class ReportPoller:
    def __init__(self, sidecars: SidecarClient) -> None:
        self.trainer: Pod | None = None  # a pod that was training when it was last asked
        self._sidecars = sidecars
        self._next = 0
        self._asked_all_after = 0.0  # the end of the latest attempt that every pod was asked about

    async def poll(self, pods: list[Pod]) -> list[PodReport]:
        """Any training pod can report the whole attempt, so pods are asked in turn until one is found."""
        pods = [pod for pod in pods if pod.running and pod.address]
        uid, self.trainer = self.trainer and self.trainer.uid, None
        self._next = next((index for index, pod in enumerate(pods) if pod.uid == uid), self._next)
        pod_reports = []
        for _ in pods[:_PODS_PER_ROUND]:
            pod = pods[self._next % len(pods)]
            if report := await self._sidecars.report(pod):
                pod_reports.append(report)
                if report.state in ("running", "draining"):
                    self.trainer = pod if report.state == "running" else None
                    break
            self._next += 1

        # Where the job link is down, a failure or a termination is known only to the pod that had it.
        # So every pod is asked once about an attempt that did not complete.
        attempts = [attempt for report in pod_reports for attempt in report.attempts]
        if _latest_bad_end(attempts) > self._asked_all_after:
            pod_reports = (
                list(filter(None, await asyncio.gather(*map(self._sidecars.report, pods)))) or pod_reports
            )
            attempts += [attempt for report in pod_reports for attempt in report.attempts]
            self._asked_all_after = _latest_bad_end(attempts)
        return pod_reports


def _latest_bad_end(attempts: list[AttemptReport]) -> float:
    return max((each.ended or 0 for each in attempts if each.outcome != "completed"), default=0)
