"""What this pod tells the other pods of its attempt, and what it has heard from them."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import console, log, variables, waiting
from ..config import PatchConfig
from ..core import failures
from ..core.attempt import Attempt, Start
from ..core.history import History
from ..core.hub import UNLINKED_SECONDS
from ..links.job import JobLink
from ..links.job_hub import HubLink, PeerConnection
from ..links.job_spoke import SpokeLink
from ..links.listener import Listener
from ..platforms.platform import Platform
from ..protocol.peer_link import JobState, PeerState


class Peers:
    """`on_news` is called with the lock held when `job` or `unreachable` may have changed."""

    def __init__(
        self,
        config: PatchConfig,
        platform: Platform,
        history: History,
        lock: "threading.RLock",
        on_news: Callable[[], None],
    ) -> None:
        self.link: JobLink | None = None
        self.own = PeerState("", 0)
        self.job = JobState()
        self._config, self._history, self._lock, self._on_news = config, history, lock, on_news
        self._platform = platform
        self._listener: Listener | None = None

    @property
    def fault(self) -> str | None:
        return self.own.fault or self.job.fault

    @property
    def broken(self) -> str | None:
        """Why no checkpoint of this attempt can become whole any more."""
        return self.job.broken or self.own.fault or self.own.cannot_save_reason

    @property
    def are_tasks(self) -> bool:
        """Whether the ranks of one machine may have a parent each."""
        start = self._history.current.start
        return bool(start and start.is_of_tasks)

    @property
    def unreachable(self) -> bool:
        """Whether it is no use waiting for the hub."""
        link = self.link
        return link is None or link.down_for >= (link.lost_seconds if self.own.notice else UNLINKED_SECONDS)

    def join(self, attempt: Attempt, start: Start) -> None:
        if self.link:
            self.link.close()
        self.link, self.job = None, JobState()
        self.own = PeerState(start.key, start.node_rank, name=self._config.pod)
        receive, secret = functools.partial(self._receive, attempt), self._config.link_secret or ""
        if start.nodes > 1 and not secret:
            console.say(
                f"no job link, since there is neither a run id nor {variables.LINK_SECRET}; "
                "this pod cannot drain or save together with the others"
            )
            return
        if start.node_rank == 0:
            self.link = HubLink(start.nodes, self.own, attempt.began, receive)
            if start.is_of_tasks:
                self._platform.announce_hub(self.listen())
            elif start.nodes > 1:
                self.listen(start.port)
        else:
            down = functools.partial(self._on_down, attempt)
            address = self._platform.hub_address if start.is_of_tasks else lambda: (start.master, start.port)
            self.link = SpokeLink(address, secret, self.own, attempt.began, receive, down)
        if start.is_of_tasks:
            self.link.awaits_newcomers = self._platform.are_tasks_coming
        self.link.always_beats = self._config.checkpoint_on_failure and start.nodes > 1
        self.link.open()

    def listen(self, port: int | None = None) -> int:
        """Without a port any will do, for a launcher that publishes it. Returns 0 if there is no listener."""
        if not self._config.link_secret:
            return 0
        if self._listener and port in (None, self._listener.port):
            return self._listener.port
        if self._listener:
            waiting.within(0, self._listener.close)
        problem = None
        for candidate in [port] if port else [self._config.link_port or 0, 0]:
            try:
                self._listener = Listener(lambda wake: self.accept(wake), candidate)
                return self._listener.port
            except OSError as error:
                log.ignored()
                self._listener, problem = None, error
        console.say(f"no job link, because this pod cannot listen ({problem}); each pod drains alone")
        return 0

    def accept(self, wake: Callable[[], object]) -> PeerConnection:
        """The listener calls this for each new connection, without the lock."""
        return PeerConnection(self._config.link_secret or "", lambda: self.link, wake)

    def tell(self, **fields: Any) -> None:
        self.own = replace(self.own, **fields)
        if self.link:
            self.link.publish(self.own)

    def tell_cannot_save(self, why: str) -> None:
        self.tell(cannot_save_reason=self.own.cannot_save_reason or f"{self._config.name} {why}")

    def tell_health(self) -> None:
        attempt = self._history.current
        if attempt.start is None:
            return
        failure = failures.first_on_pod(attempt, self._config.pod)
        lost = attempt.fault or any(worker.failed for worker in attempt.workers)
        self.tell(
            alive=len(attempt.running) == len(attempt.workers) and not attempt.stopped,
            fault=self.own.fault or (f"{self._config.name} has a failed rank or a fault" if lost else None),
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
            # With a notice, the hub was there in this drain.
            if self.job.notice and not (self.job.leaving or self.job.broken):
                self.job = replace(self.job, broken="node rank 0 is lost")
            self._on_news()
