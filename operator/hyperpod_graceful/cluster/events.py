"""Writes Events. An Event's name is derived from its subject, so replicas and restarts add it only once."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from datetime import datetime, timezone

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import NAME, Json
from hyperpod_graceful.model.pods import Pod
from hyperpod_graceful_patch.log import ignored

log = logging.getLogger(__name__)

_RETRY_SECONDS = (0.1, 0.3, 1, 2, 5, 10, 20, 30, 60, 60)  # outlasts a restart of the API server
_MOST_REMEMBERED = 20_000


def on_job(job: Job) -> Json:
    return _reference(KINDS[job.kind].api_version, job.kind, job)


def on_pod(pod: Pod) -> Json:
    return _reference("v1", "Pod", pod)


def our_events(kind: str, job: str | None = None) -> str:
    """The field selector for our Events on one job, or on all jobs of a kind."""
    return f"involvedObject.kind={kind},source={NAME}" + (f",involvedObject.name={job}" if job else "")


def _reference(version: str, kind: str, of: Job | Pod) -> Json:
    return {"apiVersion": version, "kind": kind, "namespace": of.namespace, "name": of.name, "uid": of.uid}


def event_name(subject: Json, key: str) -> str:
    digest = hashlib.sha256(f"{subject['uid']} {key}".encode()).hexdigest()[:16]
    return f"{subject['name'][:200].lower().replace('_', '-').rstrip('.-')}.{digest}"


def build_event(subject: Json, name: str, warning: bool, reason: str, message: str) -> Json:
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "metadata": {"name": name, "namespace": subject["namespace"]},
        "involvedObject": subject,
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:1000],
        "source": {"component": NAME},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def events_path(subject: Json) -> str:
    return f"/api/v1/namespaces/{subject['namespace']}/events"


class Events:
    def __init__(self, kube: Kube) -> None:
        self.kube = kube
        self._sent: dict[str, None] = {}
        self._writers = asyncio.Semaphore(3)

    def warn(
        self,
        subject: Json,
        reason: str,
        message: str,
        once_per: str = "",
        then: Callable[[], None] | None = None,
    ) -> None:
        """Posts a Warning in the background. Only the replica that creates the Event calls `then`."""
        name = event_name(subject, f"{reason} {once_per}")
        if name in self._sent:
            return
        if len(self._sent) >= _MOST_REMEMBERED:
            del self._sent[next(iter(self._sent))]
        self._sent[name] = None
        background.spawn(self.post(subject, reason, message, once_per, then=then))

    async def post(
        self,
        subject: Json,
        reason: str,
        message: str,
        once_per: str = "",
        warning: bool = True,
        annotations: Json | None = None,
        then: Callable[[], None] | None = None,
    ) -> bool:
        """Returns whether the Event exists, whichever replica made it."""
        event = build_event(subject, event_name(subject, f"{reason} {once_per}"), warning, reason, message)
        event["metadata"]["annotations"] = annotations or {}
        duplicate = False

        def create() -> None:
            nonlocal duplicate
            try:
                self.kube.send("POST", events_path(subject), event)
            except ApiError as error:
                if not (duplicate := error.status == 409):
                    raise

        exists = await self.persist(create)
        if not duplicate:
            log.log(
                logging.WARNING if warning else logging.INFO,
                message,
                extra={"reason": reason, "subject": subject},
            )
            if then:
                then()
        return exists

    async def persist(self, write: Callable[[], None]) -> bool:
        """Retries the write. Returns False if it cannot be done, as in a namespace that is being deleted."""
        for pause in (*_RETRY_SECONDS, None):
            try:
                async with self._writers:
                    await asyncio.to_thread(write)
                return True
            except ApiError as error:
                ignored()
                if pause is None or not error.transient:
                    log.warning("cannot write an Event: %s", error)
                    break
                await asyncio.sleep(max(pause, error.retry_after))
        return False
