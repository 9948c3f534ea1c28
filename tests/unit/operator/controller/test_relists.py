"""What was deleted while a watch was down."""

import asyncio
from functools import partial

import pytest

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.controller import relists
from tests.support.operator_harness import eventually, play


class Pages:
    """Answers each list with its next page, and the last one for ever."""

    def __init__(self, *pages):
        self.pages, self.asked = list(pages), []

    def get(self, path, _timeout, **query):
        self.asked.append((path, query))
        page = self.pages.pop(0) if len(self.pages) > 1 else self.pages[0]
        if isinstance(page, Exception):
            raise page
        return page


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(relists, "LISTING_SECONDS", 0.001)


def test_what_a_new_listing_leaves_out_is_forgotten_each_time():
    async def scenario():
        tracker, forgotten = relists.RelistTracker(None, "/nodes"), []

        def take(uid, event_type):
            tracker.take(uid, event_type, lambda: None, partial(forgotten.append, uid))

        for event in (("gone", "ADDED"), ("stays", "ADDED"), ("deleted", "DELETED"), ("stays", None)):
            take(*event)
        assert await eventually(lambda: forgotten) == ["gone"]
        take("new", None)
        await eventually(lambda: forgotten == ["gone", "stays"])

    asyncio.run(scenario())


def test_a_nodes_mark_goes_with_a_listing_that_is_empty_and_no_sooner():
    async def scenario(start, _):
        harness, empty = start([]), {"items": [], "metadata": {}}
        kube = Pages({**empty, "items": [{}]}, {**empty, "metadata": {"continue": "x"}}, ApiError(0, "down"))
        tracker = relists.RelistTracker(kube, "/nodes", labelSelector="marked")
        changed = partial(harness.controller.node_changed, "node")
        tracker.take("uid", "ADDED", partial(changed, "PendingReboot"), partial(changed, None))
        background.spawn(tracker.look_for_empty_listings(), awaited=False)
        await eventually(lambda: len(kube.asked) > 4)
        assert harness.cache.marked_nodes == {"node": "PendingReboot"}
        assert kube.asked[0] == ("/nodes", {"limit": 1, "labelSelector": "marked"})
        kube.pages = [empty]
        await eventually(lambda: not harness.cache.marked_nodes)

    play(scenario)
