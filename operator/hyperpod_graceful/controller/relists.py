"""Forgets the objects that were deleted while a watch was down, which kopf does not report."""

import asyncio
from collections.abc import Callable

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful_patch.log import suppress

Update = Callable[[], object]

LISTING_SECONDS = 60.0  # kopf does not say when a listing ends, so we assume that it has after this long


class RelistTracker:
    """Tracks the objects of one watch. `path` and `query` are those that list them."""

    def __init__(self, kube: Kube, path: str, **query: str) -> None:
        self._kube, self._path, self._query = kube, path, query
        self._forgetters: dict[str, Update] = {}  # by uid; each event brings a new one
        self._listing = False

    def take(self, uid: str, event_type: str | None, apply: Update, forget: Update) -> None:
        """kopf gives the objects of a listing no event type."""
        if event_type is None and not self._listing:
            self._listing = True
            background.spawn(self._forget_unless_seen_again(dict(self._forgetters)), awaited=False)
        self._forgetters[uid] = forget
        if event_type == "DELETED":
            del self._forgetters[uid]
        apply()

    async def look_for_empty_listings(self) -> None:
        """kopf reports nothing at all of a listing that is empty, so we ask whether any object is left."""
        while True:
            await asyncio.sleep(LISTING_SECONDS)
            known = dict(self._forgetters)
            with suppress(ApiError):
                if bool(known) and await asyncio.to_thread(self._none_is_left):
                    await self._forget_unless_seen_again(known)

    def _none_is_left(self) -> bool:
        page = self._kube.get(self._path, 30, limit=1, **self._query)
        return not (page["items"] or page["metadata"].get("continue"))

    async def _forget_unless_seen_again(self, known: dict[str, Update]) -> None:
        await asyncio.sleep(LISTING_SECONDS)
        self._listing = False
        for uid, forget in known.items():
            if self._forgetters.get(uid) is forget:
                self._forgetters.pop(uid)()
