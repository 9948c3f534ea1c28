"""The kopf watches. They run in a thread of their own, so that their troubles never stop admission."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import kopf

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.controller.controller import Controller
from hyperpod_graceful.controller.relists import RelistTracker, Update
from hyperpod_graceful.kinds import job_of
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.model.jobs import our_annotations, read_namespace
from hyperpod_graceful.model.names import NAME, Json
from hyperpod_graceful.model.pods import read_pod
from hyperpod_graceful_patch.log import ignored

log = logging.getLogger(__name__)

# A reader takes an object and whether it was deleted. It returns how to apply that, and how to forget it.
Reader = Callable[[Json, bool], tuple[Update, Update]]

NODE_HEALTH_LABEL = "sagemaker.amazonaws.com/node-health-status"
# Plain Unschedulable is left out, because HyperPod's routine checks set it too.
_MARKED_NODES = f"{NODE_HEALTH_LABEL} in (UnschedulablePendingReplacement,UnschedulablePendingReboot)"
_RESTART_SECONDS = 2


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf would copy every object to find what changed, which only its other kinds of handler need."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


def kopf_settings(kind: Kind, label_selectors: dict[str, str]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    # kopf removes its default finalizer wherever it sees it, even another operator's. We add none.
    settings.persistence.finalizer = f"{NAME}/unused"
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.posting.enabled = False
    # The API server does the filtering, so unrelated pods, nodes and CRDs cost us nothing.
    for plural, selector in label_selectors.items():
        settings.watching.label_selectors[plural] = selector
    settings.scanning.disabled = not kind.has_crd
    crd = f"{kind.plural}.{kind.api_group}"
    settings.watching.field_selectors["customresourcedefinitions"] = f"metadata.name={crd}"
    # The server ends each watch in time, so one that outlasts that has gone silent.
    settings.watching.server_timeout = 15
    settings.watching.client_timeout = 20
    settings.networking.connect_timeout = 5
    settings.networking.request_timeout = 30
    # Peer notices wait for the watch, so it retries soon. When the retries run out, we start kopf again.
    settings.networking.error_backoffs = (0.5, 1, 1, 2, 2, 2, 2, 2)
    # kopf holds whole objects while they are listed or queued, so small pages and short waits save memory.
    settings.watching.chunk_size = 20
    settings.queueing.idle_timeout = 0.1
    return settings


class Watches:
    """One kind's jobs and pods. kopf takes one selector for pods, so each kind runs a kopf of its own."""

    def __init__(self, kube: Kube, cache: ClusterCache, controller: Controller, kind: Kind) -> None:
        self._kube, self._cache, self._controller, self._kind = kube, cache, controller, kind
        self._selectors = {"pods": kind.pod_selector(), "nodes": _MARKED_NODES}
        if kind.job_selector:
            self._selectors[kind.plural] = kind.job_selector
        self._loop = asyncio.get_running_loop()
        self._registry = kopf.OperatorRegistry()
        kopf.on.login(registry=self._registry)(kopf.login_via_client)
        self._watch(self._pod, "v1", "pods")
        self._watch(self._job, kind.api_version, kind.plural)

    def add_shared(self, nodes: bool) -> None:
        """Adds the watches that all kinds share."""
        self._watch(self._namespace, "v1", "namespaces")
        self._watch(self._limit_range, "v1", "limitranges")
        if nodes:
            self._watch(self._node, "v1", "nodes")

    def start(self) -> None:
        threading.Thread(target=self._run, name="kopf", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                # Every replica must watch, and kopf's peering would pause all but one.
                options: Json = {"standalone": True, "clusterwide": True, "identity": NAME}
                settings = kopf_settings(self._kind, self._selectors)
                asyncio.run(kopf.operator(registry=self._registry, settings=settings, **options))
            except Exception as error:
                ignored()
                log.warning("the watches stopped and will start again: %r", error)
            time.sleep(_RESTART_SECONDS)

    def _watch(self, read: Reader, api_version: str, plural: str) -> None:
        group, _, version = api_version.rpartition("/")
        path = f"/{'apis' if group else 'api'}/{api_version}/{plural}"
        tracker = RelistTracker(self._kube, path, labelSelector=self._selectors.get(plural, ""))
        background.spawn(tracker.look_for_empty_listings(), awaited=False)

        # on.event adds no finalizer, and a handler that returns nothing writes no status.
        async def handle(event: kopf.RawEvent, **_: Any) -> None:
            body: Json = dict(event["object"])
            apply, forget = read(body, event["type"] == "DELETED")
            uid = body["metadata"]["uid"]
            self._loop.call_soon_threadsafe(tracker.take, uid, event["type"], apply, forget)
            _strip(cast(Json, event["object"]))

        kopf.on.event(group, version, plural, id=plural, registry=self._registry)(handle)

    def _pod(self, body: Json, deleted: bool) -> tuple[Update, Update]:
        job = job_of(body)
        if not job or job.kind != self._kind.name:  # the selectors of two kinds can match one pod
            return _ignore, _ignore
        pod = read_pod(body, job, self._kind.job_uid(body), self._kind.part_of(body))
        apply = partial(self._controller.pod_changed, pod, our_annotations(body), deleted)
        return apply, partial(self._controller.pod_changed, pod, {}, True)

    def _node(self, body: Json, deleted: bool) -> tuple[Update, Update]:
        changed = partial(self._controller.node_changed, body["metadata"]["name"])
        mark = (body["metadata"].get("labels") or {}).get(NODE_HEALTH_LABEL)
        return partial(changed, None if deleted else mark), partial(changed, None)

    def _job(self, body: Json, deleted: bool) -> tuple[Update, Update]:
        changed = partial(self._controller.job_changed, self._kind.read_job(body))
        return partial(changed, deleted), partial(changed, True)

    def _namespace(self, body: Json, deleted: bool) -> tuple[Update, Update]:
        name, namespaces = body["metadata"]["name"], self._cache.namespaces
        forget = partial(namespaces.pop, name, None)
        return forget if deleted else partial(namespaces.__setitem__, name, read_namespace(body)), forget

    def _limit_range(self, body: Json, deleted: bool) -> tuple[Update, Update]:
        namespace, uid = body["metadata"]["namespace"], body["metadata"]["uid"]
        forget = partial(self._cache.set_limit_range, namespace, uid, None)
        limits = body["spec"].get("limits")
        return forget if deleted else partial(self._cache.set_limit_range, namespace, uid, limits), forget


def _strip(body: Json) -> None:
    """kopf wraps an object in reference cycles, which keep it until Python's next full collection."""
    body["metadata"].pop("managedFields", None)
    body["metadata"].pop("annotations", None)  # kubectl keeps a copy of the object in one
    body.pop("spec", None)
    body.pop("status", None)


def _ignore() -> None:
    pass
