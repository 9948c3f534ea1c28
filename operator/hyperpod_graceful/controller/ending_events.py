"""Records each ending once: an Event on the job, a log line and metrics."""

import asyncio
import logging
import math
import zlib

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.events import Events, build_event, event_name, events_path, on_job
from hyperpod_graceful.model.endings import ANNOTATION, UNKNOWN, Ending, store, stored
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import Json

log = logging.getLogger(__name__)

LARGE_JOB = 16  # pods; beyond that, endings with the same outcome share an Event
_PODS_PER_EVENT = 400
_MOST_BYTES = 200_000  # annotations hold 256 KiB
_BATCH_SECONDS = 0.5


def event_key(job: Job, ending: Ending) -> str:
    if job.size > LARGE_JOB:
        return f"{ending.outcome} {zlib.crc32(ending.pod.encode()) % math.ceil(job.size / _PODS_PER_EVENT)}"
    # A crash loop before the agent starts would otherwise add an Event at every restart.
    return f"{UNKNOWN} {ending.pod}" if ending.outcome == UNKNOWN else ending.id


def ending_event(job: Job, name: str, endings: list[Ending]) -> Json:
    count = len(endings)
    while len(text := store(endings)) > _MOST_BYTES:
        endings = endings[len(endings) // 10 + 1 :]
    last = endings[-1]
    pods = len({ending.pod for ending in endings})
    after = "" if last.seconds is None else f" after {last.seconds:g}s"
    code = "" if last.exit is None else f", exit {last.exit}"
    message = f"pod {last.pod}: {last.outcome}{code}{after}: {last.detail}"
    if pods > 1:
        message = f"{pods} pods ended {last.outcome}; the latest is {message}"
    reason = "Pod" + last.outcome.title().replace("-", "")
    event = build_event(on_job(job), name, any(ending.alarming for ending in endings), reason, message)
    event["metadata"]["annotations"] = {ANNOTATION: text}
    return {**event, "count": count}


class EndingEvents:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._pending: dict[str, list[Ending]] = {}

    def record(self, job: Job, ending: Ending) -> None:
        name = event_name(on_job(job), event_key(job, ending))
        if name not in self._pending:
            background.spawn(self._flush(job, name))
        self._pending.setdefault(name, []).append(ending)

    async def _flush(self, job: Job, name: str) -> None:
        if job.size > LARGE_JOB:
            await asyncio.sleep(_BATCH_SECONDS)
        endings = self._pending.pop(name)
        # Whichever replica gets an ending into the Event also logs and counts it.
        for ending in await self._events.persist(lambda: self._merge(job, name, endings), endings):
            log.info("pod ended", extra={"namespace": job.namespace, "job": job.name, **ending.row()})
            metrics.outcomes.labels(ending.outcome).inc()
            if ending.seconds is not None:
                metrics.drain_seconds.observe(ending.seconds)

    def _merge(self, job: Job, name: str, endings: list[Ending]) -> list[Ending]:
        """Adds to the Event those that it lacks, and returns them."""
        if self._events.create(ending_event(job, name, endings)):
            return endings
        path = f"{events_path(on_job(job))}/{name}"
        existing = self._events.kube.get(path)
        known = {ending.id: ending for ending in stored(existing)}
        new = [ending for ending in endings if ending.id not in known]
        if new:
            event = ending_event(job, name, [*known.values(), *new])
            event["metadata"]["resourceVersion"] = existing["metadata"]["resourceVersion"]
            self._events.kube.send("PUT", path, {**event, "firstTimestamp": existing["firstTimestamp"]})
        return new
