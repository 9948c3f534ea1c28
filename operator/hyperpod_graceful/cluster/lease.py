"""A Lease that makes one replica the writer of endings and reports. Every replica admits and notifies."""

import asyncio
import logging
import math
import time
from datetime import datetime, timezone

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.names import Json
from hyperpod_graceful_patch.log import ignored, suppress

log = logging.getLogger(__name__)

_DURATION = 15  # seconds with no renewal, by the clock of the replica that waits, before it takes over
_MARGIN = 3.0  # the holder stops writing this much sooner
_RENEW_SECONDS = 3.0
_POLL_SECONDS = 1.0
_WRITER_SECONDS = 60.0  # A live holder stores what it has seen within this time.


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str) -> None:
        self._kube, self._name, self._identity = kube, name, identity
        self._folder = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._held_until = self._changed_at = self._other_alive_at = -math.inf
        self._seen: Json | None = None
        self._released = False
        self._lock = asyncio.Lock()

    @property
    def held(self) -> bool:
        return time.monotonic() < self._held_until

    def other_has_stored(self, seen_at: float) -> bool:
        """Whether another replica held the Lease for long enough after `seen_at` to store what it saw."""
        return self._other_alive_at > seen_at + _WRITER_SECONDS

    async def keep(self) -> None:
        last_error = None
        while True:
            try:
                async with self._lock:
                    if not self._released:
                        await asyncio.to_thread(self.contend)
                last_error = None
            except ApiError as error:
                ignored()
                if error.status != 409 and str(error) != last_error:  # 409: another replica was first
                    log.warning("cannot get the Lease that a writer of endings and reports needs: %s", error)
                last_error = str(error)
                await asyncio.sleep(error.retry_after)
            await asyncio.sleep(_RENEW_SECONDS if self.held and not last_error else _POLL_SECONDS)

    async def release(self) -> None:
        """Gives the Lease up, so that another replica can take over at once."""
        async with self._lock:
            held, self._held_until, self._released = self.held, -math.inf, True
            if held and self._seen:
                with suppress(ApiError):
                    body = {**self._seen, "spec": {}}
                    await asyncio.to_thread(self._kube.send, "PUT", f"{self._folder}/{self._name}", body, 2)

    def contend(self) -> None:
        """Takes or renews the Lease, unless another replica holds it."""
        now, path = time.monotonic(), f"{self._folder}/{self._name}"
        found = self._kube.find(path, 3)
        holder = ((found or {}).get("spec") or {}).get("holderIdentity")
        if found != self._seen:
            self._seen, self._changed_at = found, time.monotonic()
        if holder and holder != self._identity:
            self._held_until, self._other_alive_at = -math.inf, self._changed_at
            if now - self._changed_at < _DURATION:
                return
        renewed = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION, "renewTime": renewed}
        body = {**(found or {"metadata": {"name": self._name}}), "spec": spec}
        self._seen = self._kube.send("PUT" if found else "POST", path if found else self._folder, body, 3)
        self._held_until = now + _DURATION - _MARGIN
