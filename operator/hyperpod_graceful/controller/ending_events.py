"""Announces each ending once, with an Event on the job, a log line and metrics.

The JobReport is the store. An Event lists its endings in an annotation so that no replica announces one
twice. `status` reads that list only where reports are switched off, or a report has dropped endings.
"""

import asyncio
import logging
import math
import time
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import count

from hyperpod_graceful.cluster import background, metrics
from hyperpod_graceful.cluster.events import Events, build_event, event_name, events_path, on_job, our_events
from hyperpod_graceful.cluster.lease import Lease
from hyperpod_graceful.model.endings import ANNOTATION, UNKNOWN, Ending, store, stored
from hyperpod_graceful.model.jobs import Job, JobKey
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
    last = endings[-1]
    pods = len({ending.pod for ending in endings})
    after = "" if last.seconds is None else f" after {last.seconds:g}s"
    code = "" if last.exit is None else f", exit {last.exit}"
    message = f"pod {last.pod}: {last.outcome}{code}{after}: {last.detail}"
    if pods > 1:
        message = f"{pods} pods ended {last.outcome}; the latest is {message}"
    reason = "Pod" + last.outcome.title().replace("-", "")
    event = build_event(on_job(job), name, any(ending.is_bad for ending in endings), reason, message)
    event["metadata"]["annotations"] = {ANNOTATION: store(endings)}
    return {**event, "count": len(endings)}


def plan(job: Job, events: list[Json], endings: list[Ending]) -> Iterator[tuple[Json, list[Ending]]]:
    """The Events to write so that each ending is in exactly one, with the endings that each gains.
    `events` are those that exist under the job's name, whichever uid or size their writer knew it by."""
    existing = {event["metadata"]["name"]: event for event in events}
    held = {name: stored(event) for name, event in existing.items()}
    sizes = {name: len(store(rows)) for name, rows in held.items()}
    known = {ending.id for rows in held.values() for ending in rows}
    added: dict[str, list[Ending]] = {}
    for ending in {each.id: each for each in endings if each.id not in known}.values():
        key, size = event_key(job, ending), len(store([ending]))
        # An Event that is full continues in another.
        names = (event_name(on_job(job), f"{key} {part}" if part else key) for part in count())
        name = next(name for name in names if sizes.get(name, 0) + size <= _MOST_BYTES)
        sizes[name] = sizes.get(name, 0) + size
        added.setdefault(name, []).append(ending)
    for name, new in added.items():
        event = ending_event(job, name, [*held.get(name, ()), *new])
        if old := existing.get(name):
            event["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"]
            event["firstTimestamp"] = old["firstTimestamp"]
        yield event, new


class EndingEvents:
    """Only the Lease's holder writes. Other replicas keep each ending for a while, to take over."""

    def __init__(self, events: Events, lease: Lease) -> None:
        self._events, self._lease = events, lease
        self._pending: dict[tuple[JobKey, str], dict[Ending, float]] = {}  # with when each was seen

    def record(self, job: Job, ending: Ending) -> None:
        key = (job.key, job.uid)
        if key not in self._pending:
            background.spawn(self._flush(job, key))
        self._pending.setdefault(key, {})[ending] = time.monotonic()

    async def _flush(self, job: Job, key: tuple[JobKey, str]) -> None:
        try:
            while pending := self._pending[key]:
                if job.size > LARGE_JOB or not self._lease.held:
                    await asyncio.sleep(_BATCH_SECONDS)
                if not self._lease.held:
                    self._pending[key] = {
                        e: seen for e, seen in pending.items() if not self._lease.other_has_stored(seen)
                    }
                    continue
                endings, self._pending[key] = list(pending), {}
                if not await self._events.persist(partial(self._write, job, endings)):
                    _announce(job, endings)  # the log and the metrics still get the endings
        finally:
            del self._pending[key]

    def _write(self, job: Job, endings: list[Ending]) -> None:
        """Takes each ending off the list once it is stored, so that a retry starts from there."""
        kube, path = self._events.kube, events_path(on_job(job))
        about = our_events(job.kind, job.name)
        writes = list(plan(job, kube.get(path, 30, fieldSelector=about)["items"], endings))
        endings[:] = [ending for _, new in writes for ending in new]
        for event, new in writes:
            if "resourceVersion" in event["metadata"]:
                kube.send("PUT", f"{path}/{event['metadata']['name']}", event)
            else:
                kube.send("POST", path, event)
            del endings[: len(new)]
            _announce(job, new)


def _announce(job: Job, endings: list[Ending]) -> None:
    for ending in endings:
        log.info("pod ended", extra={"namespace": job.namespace, "job": job.name, **ending.row()})
        metrics.outcomes.labels(ending.outcome).inc()
        if ending.seconds is not None:
            metrics.drain_seconds.observe(ending.seconds)
