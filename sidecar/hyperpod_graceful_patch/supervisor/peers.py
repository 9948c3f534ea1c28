"""What this pod tells the other pods of its attempt, and what it has heard from them."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..config import PatchConfig
from ..core import failures
from ..core.attempt import Attempt, Start
from ..core.history import History
from ..core.hub import LOST_SECONDS, UNLINKED_SECONDS
from ..links.job import JobLink
from ..links.job_hub import HubLink, PeerConnection
from ..links.job_spoke import SpokeLink
from ..protocol.peer_link import JobState, PeerState


class Peers:
    """`on_news` is called with the lock held when `job` or `unreachable` may have changed."""

    def __init__(
        self, config: PatchConfig, history: History, lock: "threading.RLock", on_news: Callable[[], None]
    ) -> None:
        self.link: JobLink | None = None
        self.own = PeerState("", "", 0)
        self.job = JobState()
        self._config, self._history, self._lock, self._on_news = config, history, lock, on_news

    @property
    def fault(self) -> str | None:
        return self.own.fault or self.job.fault

    @property
    def broken(self) -> str | None:
        """Why no checkpoint of this attempt can become whole any more."""
        return self.job.broken or self.own.fault or self.own.cannot_save_reason

    @property
    def unreachable(self) -> bool:
        """Whether it is no use waiting for the hub."""
        patience = LOST_SECONDS if self.own.notice else UNLINKED_SECONDS
        return self.link is None or self.link.down_for >= patience

    def join(self, attempt: Attempt, start: Start) -> None:
        if self.link:
            self.link.close()
        self.own, self.job = PeerState(self._config.run_id or "", start.key, start.node_rank), JobState()
        receive = functools.partial(self._receive, attempt)
        if start.node_rank == 0:
            self.link = HubLink(start.nodes, self.own, attempt.began, receive)
        else:
            down = functools.partial(self._on_down, attempt)
            self.link = SpokeLink((start.master, start.port), self.own, attempt.began, receive, down)
        self.link.open()

    def accept(self, wake: Callable[[], object]) -> PeerConnection:
        """The host's listener calls this for each new connection, without the lock."""
        return PeerConnection(lambda: self.link, wake)

    def tell(self, **fields: Any) -> None:
        self.own = replace(self.own, **fields)
        if self.link:
            self.link.publish(self.own)

    def tell_cannot_save(self, why: str) -> None:
        self.tell(cannot_save_reason=self.own.cannot_save_reason or f"pod {self._config.pod} {why}")

    def tell_health(self) -> None:
        attempt = self._history.current
        if attempt.start is None:
            return
        failure = failures.first_on_pod(attempt, self._config.pod)
        lost = attempt.fault or any(worker.failed for worker in attempt.workers)
        self.tell(
            alive=len(attempt.running) == len(attempt.workers) and not attempt.stopped,
            fault=self.own.fault
            or (f"pod {self._config.pod} has a failed rank or a fault" if lost else None),
            failure=failure,
        )

    def _receive(self, attempt: Attempt, job: JobState) -> None:
        with self._lock:
            attempt.job_failure = job.failure or attempt.job_failure
            if attempt is self._history.current:
                self.job = job
                self.tell(hub_id=job.hub_id)
                self._on_news()

    def _on_down(self, attempt: Attempt) -> None:
        with self._lock:
            if attempt is not self._history.current or not self.unreachable:
                return
            if self.job.notice and not (
                self.job.leaving or self.job.broken
            ):  # The hub was there in this drain.
                self.job = replace(self.job, broken="node rank 0 is lost")
            self._on_news()
