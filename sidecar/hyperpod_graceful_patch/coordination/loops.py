"""Follows the ranks of one attempt: their exceptions, their training loops and their checkpoints."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import console, protocol
from ..config import PatchConfig
from ..core import protection
from ..core.history import Attempt, Worker
from ..links.ranks import RankConnection
from ..processes import proc, ranks
from ..protocol import Broken, Loop, Protection, Risk, SaveRequest, SaveResult
from .exchanges import Exchanges
from .peers import Peers

DRAIN_REQUEST = "drain"

# A rank that has just reached its last step is left to finish. Later it is like any other script.
_FINISHING_SECONDS = 10.0
_MOST_KEPT = 5
_MOST_LINES = 200


@dataclass(eq=False)
class _Rank:
    connection: RankConnection
    worker: Worker
    loop: Loop
    since: float
    connected: bool = True
    told: set[object] = field(default_factory=set)

    @property
    def in_loop(self) -> bool:
        finishing = self.loop.state == "finished" and time.monotonic() - self.since < _FINISHING_SECONDS
        return self.connected and (self.loop.state == "training" or finishing)


def _keep_once(kept: list[Any], item: object) -> None:
    if item not in kept and len(kept) < _MOST_KEPT:
        kept.append(item)


class Loops:
    def __init__(self, config: PatchConfig, attempt: Attempt, peers: Peers) -> None:
        self.imported: set[str] = set()
        self.risks: dict[str, Risk] = {}
        self.saves: dict[str, SaveResult] = {}
        self.send_signal: Callable[[Worker, int], None] | None = None  # set while a drain asks for a save
        self._config, self._attempt, self._peers = config, attempt, peers
        self._exchanges = Exchanges(peers)
        self._ranks: dict[RankConnection, _Rank] = {}
        self._said: set[str] = set()
        self._requests: set[str] = set()

    @property
    def in_loop(self) -> set[int]:
        """The pids of the ranks that answer a request to save."""
        return {rank.connection.pid for rank in self._ranks.values() if rank.in_loop}

    @property
    def protection(self) -> Protection | None:
        """None while no rank has entered a loop."""
        rank = next(iter(self._ranks.values()), None)
        return protection.in_loop(rank.loop.framework, self.risks.values()) if rank else None

    def ran_to_end(self, worker: Worker) -> bool:
        latest = {rank.loop.rank: rank.loop.state for rank in self._ranks.values() if rank.worker is worker}
        return set(latest.values()) == {"finished"}

    def save_now(self, request: str) -> None:
        if request in self._requests or request in self._peers.own.save_requests:
            return
        if refusal := self._refusal():
            self._note_save(SaveResult(request, refusal=refusal))
        else:
            self._peers.tell(save_requests=(*self._peers.own.save_requests, request)[-_MOST_KEPT:])

    def pass_on_news(self) -> None:
        """Tells each rank what it has not been told."""
        new = [request for request in self._peers.job.save_requests if request not in self._requests]
        self._requests.update(new)
        messages: list[SaveRequest | Broken] = [SaveRequest(request, stop=False) for request in new]
        if self.send_signal:
            messages.append(SaveRequest(DRAIN_REQUEST, stop=True))
        self._tell(messages)
        self._exchanges.settle()  # an answer that came with the bad news may still make a checkpoint whole
        if self._peers.broken:
            self._tell([Broken(self._peers.broken)])

    def on_message(self, connection: RankConnection, message: Any) -> None:
        rank = self._ranks.get(connection)
        if message is None:
            if rank:
                rank.connected = False
            return
        worker = rank.worker if rank else ranks.worker_of(connection.pid, self._attempt.workers)
        if worker is None:
            return  # it is left over from an earlier attempt
        match message:
            case protocol.Raised():
                self._on_raised(worker, connection.pid, message)
            case protocol.Imported():
                self.imported.add(message.framework)
            case Loop():
                self._on_loop(rank or _Rank(connection, worker, message, 0.0), message)
            case Risk():
                self.warn(message)
            case protocol.Say():
                self._say(message.text)
            case protocol.Checked():
                self._attempt.resume_check = message.verdict
            case protocol.Fresh():
                _keep_once(self._attempt.fresh_loops, message.loop)
            case protocol.Incident():
                _keep_once(self._attempt.incidents, message)
                self._say(f"warning: {message.text}")
            case protocol.Offer():
                self._exchanges.offer(connection, (worker, rank and rank.loop.rank), message)
            case protocol.Saved():
                self._on_saved(message)
            case protocol.Declined():
                self._on_declined(worker, connection.pid, message)

    def warn(self, risk: Risk) -> None:
        if risk.text not in self.risks and len(self.risks) < _MOST_KEPT:
            self.risks[risk.text] = risk
            self._say(f"{'warning' if risk.protected else 'not protected'}: {risk.text}")

    def _on_raised(self, worker: Worker, pid: int, raised: protocol.Raised) -> None:
        if raised.exception == "KeyboardInterrupt" and worker.signals:
            return
        process = proc.find(pid)
        if pid == worker.pid or (process and ranks.has_joined_group(process)):
            worker.raised = worker.raised or raised
        elif not worker.raised_below or raised.monotonic - worker.raised_below.monotonic > 30:
            worker.raised_below = raised  # a launcher's own exception soon follows its rank's

    def _on_loop(self, rank: _Rank, loop: Loop) -> None:
        rank.loop, rank.since = loop, time.monotonic()
        self._ranks[rank.connection] = rank
        if loop.resumed_step is not None:
            self._attempt.resumed_step = loop.resumed_step
        self.pass_on_news()

    def _on_saved(self, saved: protocol.Saved) -> None:
        attempt, checkpoint = self._attempt, saved.checkpoint
        if (checkpoint.step, checkpoint.path) not in [(each.step, each.path) for each in attempt.checkpoints]:
            attempt.checkpoints = [*attempt.checkpoints, checkpoint][-_MOST_KEPT:]
        for request in saved.requests:
            if request == DRAIN_REQUEST:
                attempt.drain_checkpoint = attempt.drain_checkpoint or checkpoint
            elif request not in self.saves:
                self._note_save(SaveResult(request, checkpoint))
        if saved.requests:
            self._say(f"saved step {checkpoint.step} to {checkpoint.path}")
        if risk := protection.slow_save(checkpoint.seconds, self._config.drain_timeout):
            self.warn(risk)

    def _on_declined(self, worker: Worker, pid: int, declined: protocol.Declined) -> None:
        if declined.id != DRAIN_REQUEST:
            self._note_save(SaveResult(declined.id, refusal=declined.why[:300]))
        elif declined.wants_signal and self.send_signal:
            self.send_signal(worker, pid)
        else:
            self._attempt.not_saved = self._attempt.not_saved or declined.why

    def _refusal(self) -> str | None:
        if not self._config.checkpoint:
            return "the job does not have hyperpod-graceful/checkpoint: auto"
        if not self.in_loop:
            return "its ranks are not in a Transformers or Lightning training loop"
        return "this pod has no job link" if self._peers.unreachable else self._peers.broken

    def _note_save(self, result: SaveResult) -> None:
        self.saves = dict([*self.saves.items(), (result.id, result)][-_MOST_KEPT:])

    def _tell(self, messages: list[SaveRequest | Broken]) -> None:
        for rank in self._ranks.values():
            for message in messages:
                key = message if isinstance(message, SaveRequest) else Broken
                if rank.connected and key not in rank.told:
                    rank.told.add(key)
                    rank.connection.send(message)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said = {text} if len(self._said) > _MOST_LINES else {*self._said, text}
            console.say(text)
