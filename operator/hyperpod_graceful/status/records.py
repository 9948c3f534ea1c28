"""What is left of one job: any of the job itself, its report, its pods and its Events. Does no I/O."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from hyperpod_graceful.model.endings import Ending, stored
from hyperpod_graceful.model.failures import first_without_report
from hyperpod_graceful.model.jobs import FINAL_VERDICTS, Job
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful.model.pods import Pod, timestamp
from hyperpod_graceful.model.reports import FirstFailure, Report
from hyperpod_graceful_patch.protocol.codec import printable
from hyperpod_graceful_patch.protocol.records import Checkpoint

_MUCH_LOST_SECONDS = 900.0
_TRY_A_TIMER = (
    f'this job has lost work between its checkpoints. With the annotation {PREFIX}checkpoint-every: "auto" '
    "it also saves by the clock, for under 2% of its time"
)


@dataclass(frozen=True)
class JobRecords:
    kind: str
    namespace: str
    name: str
    job: Job | None = None
    report: Report | None = None
    pods: list[Pod] = dataclasses.field(default_factory=list)
    events: list[Json] = dataclasses.field(default_factory=list)
    job_hidden: bool = False  # the user may not read the job, so its absence proves nothing
    notes: tuple[str, ...] = ()  # what could not be read, and what to do about it

    @property
    def uid(self) -> str | None:
        known = self.job or self.report
        return known.uid if known else next(filter(None, map(event_uid, self.events)), None)

    @property
    def exists(self) -> bool:
        if self.job_hidden:
            return self.report is not None and self.report.gone is None
        return self.job is not None

    @property
    def created(self) -> float | None:
        known = self.job or self.report
        return known.created if known and known.created else None

    @cached_property
    def endings(self) -> list[Ending]:
        """Oldest first. Events are read only where there is no report, or it has had to drop endings."""
        if self.report and not self.report.dropped.endings:
            return list(self.report.endings)
        found = [ending for event in self.events for ending in stored(event)]
        found += self.report.endings if self.report else ()
        return sorted({(each.pod, each.id): each for each in found}.values(), key=lambda each: each.at)

    @property
    def verdict(self) -> str:
        if self.job:
            reported = self.report is not None and self.report.verdict == "running"
            return self.job.with_pods(reported or any(pod.running for pod in self.pods)).verdict
        if self.report and (self.job_hidden or self.report.verdict in FINAL_VERDICTS):
            return self.report.verdict
        outcomes = {ending.outcome for ending in self._last_endings()}
        if outcomes == {"completed"} and not any(pod.running for pod in self.pods):
            return "completed"
        return "failed" if "failed" in outcomes else "deleted"

    @property
    def first_failure(self) -> FirstFailure | None:
        return self.report.first_failure if self.report else first_without_report(self._last_endings())

    @property
    def last_checkpoint(self) -> Checkpoint | None:
        return self.report.checkpoints[-1] if self.report and self.report.checkpoints else None

    @property
    def warnings(self) -> list[str]:
        """Those of our Events, and the early warnings and incidents, which outlast them in the report."""
        events = (event for event in self.events if event.get("type") != "Normal" and not stored(event))
        messages = [printable(event.get("message", "")) for event in events]
        early = self.report.protection.warnings if self.report and self.report.protection else ()
        attempts = self.report.attempts if self.report else ()
        kept = [*early, *(each.describe(incident) for each in attempts for incident in each.incidents)]
        return [*messages, *(text for text in kept if not any(text in each for each in messages))]

    @property
    def suggestions(self) -> list[str]:
        if not self.report or self.report.costs.lost_seconds < _MUCH_LOST_SECONDS:
            return []
        has_timer = any(x.name == "checkpoint-every" and x.value != "off" for x in self.report.settings)
        return [] if has_timer else [_TRY_A_TIMER]

    @property
    def not_enabled(self) -> bool:
        """Whether the job has pods, and nothing shows that any of them was ever injected."""
        return bool(self.pods) and not (self.report or self.events or any(pod.injected for pod in self.pods))

    def _last_endings(self) -> list[Ending]:
        """How the pods of the last attempt ended, oldest first. Idle spares are left out."""
        trained = [ending for ending in self.endings if ending.outcome != "idle"]
        attempt = next((ending.attempt for ending in reversed(trained) if ending.attempt is not None), None)
        # A replacement pod takes over its predecessor's node rank, or else its name.
        latest = {each.pod if each.rank is None else each.rank: each for each in trained}
        kept = [each for each in latest.values() if each.attempt in (attempt, None)]
        return sorted(kept, key=lambda each: each.at)


def event_uid(event: Json) -> str | None:
    uid: str | None = event["involvedObject"].get("uid")
    return uid


def latest_uid(job: Job | None, reports: list[Report], events: list[Json]) -> str | None:
    """Of the jobs that have had one name, the live one, or else the one that was seen last."""
    if job:
        return job.uid
    if reports:
        return max(reports, key=lambda report: report.created).uid
    owned = (event for event in events if event_uid(event))
    latest = max(owned, key=lambda event: timestamp(event.get("firstTimestamp")), default=None)
    return event_uid(latest) if latest else None
