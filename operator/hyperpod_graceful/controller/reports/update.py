"""Folds what the operator sees of a job into its report. Does no I/O, and counts nothing twice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from hyperpod_graceful.controller.reports import attempts, bounds, costs, incidents
from hyperpod_graceful.model import failures
from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.jobs import FINAL_VERDICTS, Job, JobVerdict
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful.model.reports import Gap, GpuSeconds, Outcomes, Report
from hyperpod_graceful.model.settings import Setting
from hyperpod_graceful_patch.protocol.records import AttemptReport, Checkpoint, PodReport

Counts = TypeVar("Counts", GpuSeconds, Outcomes)

_HANDOVER_SECONDS = 10.0  # a shorter change of writers, as in a rollout, is not recorded as a gap
_UNDER_WAY = {"running", "draining"}


@dataclass(frozen=True)
class Observation:
    job: Job
    now: float
    gone: bool = False  # the job has been deleted
    pods: Sequence[Pod] = ()
    pod_reports: Sequence[PodReport] = ()  # from those of the pods that were asked, and answered
    endings: Sequence[Ending] = ()  # some may be in the report already
    nodes: Mapping[str, str] = field(default_factory=dict)  # by pod name, also of pods that are gone
    settings: tuple[Setting, ...] = ()
    earlier_checkpoints: Sequence[Checkpoint] = ()  # of earlier jobs with the same run id

    @property
    def job_now(self) -> Job:
        return self.job.with_pods(any(pod.running for pod in self.pods))

    @property
    def states(self) -> set[str | None]:
        return {each.state for each in self.pod_reports} - {"unpatched"}


def with_gap(report: Report, pods: Sequence[Pod], now: float) -> Report:
    """Called when a writer loads the report. Any time in which nobody watched the pods becomes a gap."""
    unwatched = report.updated if report.pods_left else min((pod.created for pod in pods), default=now)
    began = max(unwatched, report.updated)
    if now - began <= _HANDOVER_SECONDS:
        return report
    return replace(report, gaps=(*report.gaps, Gap(began, now)), updated=now)


def updated(report: Report, seen: Observation, log_text: bool = True) -> Report:
    before = report
    known = {*report.dropped_ids, *(ending.id for ending in report.endings)}
    endings = [bounds.clipped(each) for each in {e.id: e for e in seen.endings if e.id not in known}.values()]
    reported = [bounds.clipped(attempt) for each in seen.pod_reports for attempt in each.attempts]
    if not log_text:
        endings = list(map(bounds.ending_without_log_text, endings))
        reported = list(map(bounds.attempt_without_log_text, reported))

    for attempt in [*reported, *(ending.report for ending in endings if ending.report)]:
        report = _with_checkpoints(attempts.merge(report, attempt, seen.nodes), attempt)
    report = incidents.with_lost_checkpoints(report, seen.earlier_checkpoints)
    report = failures.with_first_failure(report, endings, seen.nodes)
    report = _with_verdict(_with_endings(report, endings), seen)
    report = _with_gpu_seconds(_with_preemptions(report), seen)
    report = costs.with_costs(before, report, seen.pods, seen.now if seen.states & _UNDER_WAY else None)

    protection = next((each.protection for each in seen.pod_reports if each.protection), None)
    # Pods keep the settings that they started with, whatever happens to the annotations.
    started = report.settings and any(pod.running for pod in seen.pods)
    report = replace(
        report,
        protection=bounds.clipped(protection) or report.protection,
        settings=report.settings if started or (report.finished and report.settings) else seen.settings,
        run_id=report.run_id or next((bounds.clipped(pod.run_id) for pod in seen.pods if pod.run_id), None),
        pods_left=bool(seen.pods),
        updated=seen.now,
    )
    return bounds.within_counts(report)


def phase(report: Report, seen: Observation) -> str:
    """What the job's GPUs are doing. One of PHASES."""
    states = seen.states
    if "draining" in states:
        return "draining"
    if seen.job.finished:
        return "held"
    if seen.gone or seen.job.suspended:
        return "draining"
    # If no sidecar can be reached, the job's own conditions decide.
    if "running" in states or (not states and seen.job_now.running and all(pod.running for pod in seen.pods)):
        return "training"
    if any(pod.crash_looping for pod in seen.pods):
        return "crash-looping"
    if any(pod.terminating_since and pod.running for pod in seen.pods):
        return "draining"
    return "restarting" if report.attempt_count else "starting"


def _add(counts: Counts, name: str, amount: float) -> Counts:
    name = name.replace("-", "_")
    return replace(counts, **{name: round(getattr(counts, name) + amount, 3)})


def _with_checkpoints(report: Report, reported: AttemptReport) -> Report:
    known = {(each.step, each.path) for each in report.checkpoints}
    oldest = report.checkpoints[0].at if report.dropped.checkpoints else -1.0  # older ones were dropped
    new = [each for each in reported.checkpoints if (each.step, each.path) not in known and each.at > oldest]
    ordered = sorted([*report.checkpoints, *new], key=lambda each: each.at)
    # Each timed checkpoint replaces the one before it, in the report as on the disk.
    replaced = [each for each in ordered if each.reason == "timer"][:-1]
    return replace(report, checkpoints=tuple(each for each in ordered if each not in replaced))


def _with_endings(report: Report, new: list[Ending]) -> Report:
    outcomes = report.outcomes
    for ending in new:
        outcomes = _add(outcomes, ending.outcome, 1)
    endings = [*report.endings, *(replace(ending, report=None, failure=None) for ending in new)]
    return replace(report, outcomes=outcomes, endings=tuple(sorted(endings, key=lambda ending: ending.at)))


def _with_verdict(report: Report, seen: Observation) -> Report:
    job = seen.job_now
    verdict: JobVerdict = job.verdict
    if seen.gone and not job.finished:
        verdict = report.verdict if report.verdict in FINAL_VERDICTS else "deleted"
    elif verdict == "pending" and "running" in seen.states:
        verdict = "running"
    stopped = verdict in (*FINAL_VERDICTS, "suspended") and not any(pod.running for pod in seen.pods)
    return replace(
        report,
        verdict=verdict,
        finished=(report.finished or job.finished_at or seen.now) if verdict in FINAL_VERDICTS else None,
        gone=(report.gone or seen.now) if seen.gone else None,
        attempts=tuple(attempts.closed(each, seen.now) if stopped else each for each in report.attempts),
    )


def _with_preemptions(report: Report) -> Report:
    total, counted = report.preemptions, []
    for attempt in report.attempts:
        if attempt.preempted and attempt.outcome and not attempt.counted:
            attempt = replace(attempt, counted=True)
            if saved := attempt.checkpoint:
                kept = round(total.kept_seconds + max(saved.seconds_of_work_saved, 0), 3)
                total = replace(total, saved=total.saved + 1, kept_seconds=kept)
            else:
                total = replace(total, unsaved=total.unsaved + 1)
        counted.append(attempt)
    return replace(report, preemptions=total, attempts=tuple(counted))


def _with_gpu_seconds(report: Report, seen: Observation) -> Report:
    seconds = max(seen.now - report.updated, 0) if report.pods_left else 0
    amount = seconds * sum(pod.holds_gpus for pod in seen.pods)
    return replace(report, gpu_seconds=_add(report.gpu_seconds, phase(report, seen), amount))
