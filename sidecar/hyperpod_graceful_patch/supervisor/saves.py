"""Every request to save, whoever makes it, and the ranks' answers."""

from collections.abc import Callable

from ..config import PatchConfig
from ..core.attempt import Progress
from ..core.worker import Worker, WorkerState
from ..protocol.rank_link import RESTART, TIMED, Declined, Saved, SaveRequest
from ..protocol.records import SaveResult
from .peers import Peers

_DRAIN = "drain"
_MOST_KEPT = 5


class Saves:
    def __init__(self, config: PatchConfig, progress: Progress, peers: Peers) -> None:
        # A drain sets this while it asks for a save. It sends the drain signal to a rank that declines.
        self.signal_instead: Callable[[Worker, int], None] | None = None
        self.seconds_left: Callable[[], float | None] = lambda: None
        self._config, self._progress, self._peers = config, progress, peers
        self._results: dict[str, SaveResult] = {}
        self._passed_on: set[str] = set()

    @property
    def results(self) -> tuple[SaveResult, ...]:
        return tuple(self._results.values())[-_MOST_KEPT:]

    def request(self, request_id: str, in_loop: bool) -> None:
        """The request goes to the hub, from which every pod gets it, this one included."""
        own = self._peers.own.save_requests
        if request_id in self._passed_on or request_id in own:
            return
        if refusal := self._refusal(in_loop):
            if not request_id.startswith((TIMED, RESTART)):
                self._results[request_id] = SaveResult(request_id, refusal=refusal)
        else:
            self._peers.tell(save_requests=(*own, request_id)[-_MOST_KEPT:])

    def take_due(self) -> list[SaveRequest]:
        """The requests that are new. A drain's is repeated, for ranks that enter their loop late."""
        new = [each for each in self._peers.job.save_requests if each not in self._passed_on]
        self._passed_on.update(new)
        due = [SaveRequest(each, stop=False) for each in new]
        return [*due, SaveRequest(_DRAIN, True, self.seconds_left())] if self.signal_instead else due

    def on_saved(self, worker: Worker, saved: Saved) -> None:
        progress, checkpoint = self._progress, saved.checkpoint
        progress.add_checkpoint(checkpoint)
        for request_id in saved.requests:
            if request_id == _DRAIN:
                progress.drain_checkpoint = progress.drain_checkpoint or checkpoint
                worker.enter(WorkerState.SAVED)
            elif not request_id.startswith(TIMED):  # Nobody waits for the answer to the timer's.
                self._results.setdefault(request_id, SaveResult(request_id, checkpoint))

    def on_declined(self, worker: Worker, pid: int, declined: Declined) -> None:
        if declined.id.startswith(TIMED):
            return
        if declined.id != _DRAIN:
            self._results[declined.id] = SaveResult(declined.id, refusal=declined.why[:300])
        elif declined.wants_signal and self.signal_instead:
            self.signal_instead(worker, pid)
        else:
            self._progress.not_saved_reason = self._progress.not_saved_reason or declined.why

    def _refusal(self, in_loop: bool) -> str | None:
        if not self._config.checkpoint:
            return "the job does not have hyperpod-graceful/checkpoint: auto"
        if not in_loop:
            return "its ranks are not in a Transformers, Lightning or resumable() loop, nor call should_save"
        return "this pod has no job link" if self._peers.unreachable else self._peers.broken
