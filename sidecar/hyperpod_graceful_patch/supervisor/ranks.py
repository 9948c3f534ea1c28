"""Follows the ranks of one attempt through their messages, and passes the job's news on to them."""

from dataclasses import dataclass, field
from typing import Any

from .. import console
from ..config import PatchConfig
from ..core.history import History
from ..core.protection import slow_save
from ..core.worker import Worker
from ..links.ranks import RankConnection
from ..processes import proc
from ..processes.ranks import worker_of
from ..protocol import rank_link, records
from ..protocol.rank_link import Announce, Broken, Loop, SaveRequest
from .exchanges import Exchanges
from .peers import Peers
from .protection import ProtectionWatch
from .saves import Saves
from .survivors import Survivors

MESSAGE_KINDS = (
    *(Announce, rank_link.Raised, rank_link.Imported, Loop, rank_link.StartupWarning, rank_link.LogLine),
    *(
        rank_link.Offer,
        rank_link.Saved,
        rank_link.Declined,
        rank_link.Checked,
        rank_link.Fresh,
        records.Incident,
    ),
    *(rank_link.SaveDue, rank_link.GotSigterm, rank_link.Followed, rank_link.Lost, rank_link.Rescued),
)

# A rank that has just reached its last step is left to finish. Later it is like any other script.
_FINISHING_SECONDS = 10.0
_MOST_KEPT = 5
_MOST_LINES = 200


@dataclass(eq=False)
class _Rank:
    """A rank that has entered a loop. Its state is the latest Loop message."""

    worker: Worker
    loop: Loop
    since: float
    connected: bool = True
    told: set[object] = field(default_factory=set)


class Ranks:
    def __init__(self, config: PatchConfig, history: History, peers: Peers, protection: ProtectionWatch):
        self._config, self._history, self._peers, self._protection = config, history, peers, protection
        self._progress = history.current.progress
        self.saves = Saves(config, self._progress, peers)
        self.survivors = Survivors(config, history, peers)
        self._exchanges = Exchanges(peers)
        self._ranks: dict[RankConnection, _Rank] = {}
        self._said: set[str] = set()

    @property
    def in_loop(self) -> set[int]:
        """The pids of the ranks that answer a request to save."""

        def answers(rank: _Rank) -> bool:
            is_recent = self._history.clock() - rank.since < _FINISHING_SECONDS
            return rank.loop.state == "training" or (rank.loop.state == "finished" and is_recent)

        return {
            connection.pid for connection, rank in self._ranks.items() if rank.connected and answers(rank)
        }

    def ran_to_end(self, worker: Worker) -> bool:
        latest = {rank.loop.rank: rank.loop.state for rank in self._ranks.values() if rank.worker is worker}
        return set(latest.values()) == {"finished"}

    def pass_on_news(self) -> None:
        self.survivors.pass_on_news()  # It comes first, since in a drain a rank exits when it hears Broken.
        for request in self.saves.take_due():
            self._tell_once(request, request)
        self._exchanges.settle()  # An answer that came with the bad news may still make a checkpoint whole.
        if self._peers.broken:
            self._tell_once(Broken, Broken(self._peers.broken))

    def on_message(self, connection: RankConnection, message: Any) -> None:
        """`message` is None when the connection has closed."""
        rank, pid, progress = self._ranks.get(connection), connection.pid, self._progress
        if message is None:
            if rank:
                rank.connected = False
                self.survivors.on_message(connection, None)
            return
        worker = rank.worker if rank else worker_of(pid, self._history.current.workers)
        if worker is None:
            return  # The sender is left over from an earlier attempt.
        match message:
            case Announce():
                self._on_announce(worker, pid, message)
            case rank_link.Raised():
                worker.raised_exception(message, by_rank=pid == worker.pid or pid in worker.in_group)
            case rank_link.Imported():
                self._protection.imported(message.framework)
            case Loop():
                rank = self._ranks.setdefault(connection, _Rank(worker, message, 0.0))
                rank.loop, rank.since = message, self._history.clock()
                self._protection.entered_loop(message.framework)
                progress.finished_folders += message.folders
                if message.resumed_step is not None:
                    progress.resumed_step = message.resumed_step
            case rank_link.StartupWarning():
                self._protection.warn(message)
            case rank_link.LogLine():
                self._say_once(message.text, message.is_agreed)
            case rank_link.Checked():
                if not progress.is_inexact:  # A later loop of the script's does not make up for it.
                    progress.resume_check = message.verdict
            case rank_link.Fresh():
                _keep_once(progress.fresh_loops, message.loop)
            case records.Incident():
                _keep_once(progress.incidents, message)
                self._say_once(f"warning: {message.text}")
            case rank_link.Offer():
                self._exchanges.offer(connection, (worker, message.rank), message)
            case rank_link.SaveDue():
                self.saves.request(message.id, in_loop=True)
            case rank_link.Saved():
                self._on_saved(worker, message)
            case rank_link.Declined():
                self.saves.on_declined(worker, pid, message)
            case rank_link.Followed() | rank_link.Lost() | rank_link.Rescued():
                if isinstance(message, rank_link.Followed) and message.has_survived and not worker.failed:
                    worker.has_outlived_loss = True
                self.survivors.on_message(connection, message)

    def _on_announce(self, worker: Worker, pid: int, announce: Announce) -> None:
        match announce.stage:
            case "started":
                # A rank's children inherit its variables, so the rank is the first living Python with them.
                identity = (announce.rank, announce.local_rank, announce.world, announce.launch)
                if not proc.find(worker.given_ranks.get(identity, 0)):
                    worker.given_ranks[identity] = pid
            case "importing":
                self._protection.still_importing()
            case "joined":
                worker.in_group.add(pid)
            case "left":
                worker.in_group.discard(pid)

    def _on_saved(self, worker: Worker, saved: rank_link.Saved) -> None:
        self.saves.on_saved(worker, saved)
        if saved.requests:
            self._say_once(f"saved step {saved.checkpoint.step} to {saved.checkpoint.path}", is_agreed=True)
        if risk := slow_save(saved.checkpoint.seconds, self._config.drain_timeout):
            self._protection.warn(risk)

    def _tell_once(self, key: object, message: SaveRequest | Broken) -> None:
        for connection, rank in self._ranks.items():
            if rank.connected and key not in rank.told:
                rank.told.add(key)
                connection.send(message)

    def _say_once(self, text: str, is_agreed: bool = False) -> None:
        if is_agreed and self._config.slurm_step and self._peers.own.node:
            return  # Slurm's tasks share one log.
        if text not in self._said:
            self._said = {text} if len(self._said) > _MOST_LINES else {*self._said, text}
            console.say(text)


def _keep_once(kept: list[Any], item: object) -> None:
    if item not in kept and len(kept) < _MOST_KEPT:
        kept.append(item)
