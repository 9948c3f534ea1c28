"""With `checkpoint-on-failure`: names a rank or a node that is lost, and gives the survivors time to save.

A process that has ended is lost for certain. A silent node or a stopped process is only a suspect until a
rank finds that it does not answer either, so that trouble of the job link alone never costs a job its run.
"""

import math
import signal

from .. import console
from ..config import PatchConfig
from ..core import losses
from ..core.history import History
from ..links.ranks import RankConnection
from ..processes import proc
from ..protocol import records
from ..protocol.rank_link import Followed, Loss, Lost, Rescued, Suspect
from .peers import Peers

_FROZEN_SECONDS = 5.0
_ASK_AGAIN_SECONDS = 3.0
_LEAVING_SECONDS = 10.0  # Once the save is over, the survivors only have to exit.


class Survivors:
    """One attempt's. Its callers hold the supervisor's lock."""

    def __init__(self, config: PatchConfig, history: History, peers: Peers) -> None:
        self._config, self._clock, self._attempt, self._peers = config, history.clock, history.current, peers
        self._ranks: dict[RankConnection, int] = {}  # those that are followed now
        self._has_followed = self._has_said_silence = False
        self._stopped_since: dict[RankConnection, float] = {}
        self._asked_at = -math.inf
        self._deadline = math.inf

    @property
    def are_saving(self) -> bool:
        """Whether the launcher must leave the ranks alone. A pod that has none waits for the others'."""
        loss, job = self._attempt.progress.loss, self._peers.job
        if loss is None or self._clock() >= self._deadline:
            return False
        is_over = self._attempt.progress.rescue or (loss.node == 0 and loss.is_whole_node)
        return bool(self._ranks or (job.has_survivors and not (is_over or self._peers.unreachable)))

    @property
    def may_have_to_save(self) -> bool:
        return bool(self._ranks) and self._attempt.progress.loss is None

    @property
    def suspect(self) -> Loss | None:
        link = self._peers.link
        return (link and link.suspect()) or self._peers.own.suspect or self._peers.job.suspect

    def on_message(self, connection: RankConnection, message: object) -> None:
        """`message` is None when the connection has closed."""
        match message:
            case Followed(is_followed=True):
                self._ranks[connection], self._has_followed = message.rank, True
                if loss := self._attempt.progress.loss:
                    connection.send(Lost(loss))
            case Followed():
                self._ranks.pop(connection, None)
            case None if connection in self._ranks:
                rank = self._ranks.pop(connection)
                if not self._peers.broken:  # Otherwise the ranks are leaving a drain that cannot save.
                    self._declare(self._own_loss(rank, losses.DIED))
            case Lost():
                self._declare(message.loss)
            case Rescued():
                self._peers.tell(rescue=self._peers.own.rescue or message)
            case _:
                return
        self._peers.tell(followed=tuple(sorted(self._ranks.values())))

    def name_failed_rank(self) -> None:
        attempt = self._attempt
        if self._has_followed and (failed := next((each for each in attempt.workers if each.failed), None)):
            rank = failed.raised.rank if failed.raised else attempt.global_rank(failed)
            self._declare(self._own_loss(rank, losses.FAILED if failed.raised else losses.DIED))

    def pass_on_news(self) -> None:
        progress, peers = self._attempt.progress, self._peers
        if progress.loss is None and (loss := peers.job.loss or peers.own.loss):
            self._begin(loss)
        if progress.loss and not progress.rescue and (rescue := peers.own.rescue or peers.job.rescue):
            progress.rescue, self._deadline = rescue, min(self._deadline, self._clock() + _LEAVING_SECONDS)
            if saved := rescue.checkpoint:
                progress.add_checkpoint(saved)
            text = losses.describe(progress.loss, rescue)
            progress.incidents.append(records.Incident(records.RANK_LOST, text))
            console.say(text)

    def watch(self) -> None:
        """Is called several times a second."""
        now, suspect = self._clock(), self.suspect
        stopped = [each for each in self._ranks if (found := proc.find(each.pid)) and found.is_stopped()]
        self._stopped_since = {each: self._stopped_since.get(each, now) for each in stopped}
        frozen = [
            self._ranks[x] for x, since in self._stopped_since.items() if now - since >= _FROZEN_SECONDS
        ]
        self._peers.tell(suspect=self._own_loss(frozen[0], losses.FROZEN) if frozen else None)
        if suspect is None or self._attempt.progress.loss or not self._attempt.training:
            return
        asker = next((each for each in self._ranks if each not in stopped), None)
        if asker and suspect.ranks and now - self._asked_at >= _ASK_AGAIN_SECONDS:
            self._asked_at = now
            asker.send(Suspect(suspect))
        elif not (self._has_followed or self._has_said_silence) and suspect.summary == losses.SILENT:
            self._has_said_silence = True
            console.say(f"warning: {losses.who(suspect)} has fallen silent")

    def _own_loss(self, rank: int | None, summary: str) -> Loss:
        return Loss(self._config.pod, self._peers.own.node, () if rank is None else (rank,), summary)

    def _declare(self, loss: Loss) -> None:
        if not (self._attempt.stopped or self._peers.own.loss or self._peers.job.loss):
            self._peers.tell(loss=loss, fault=self._peers.own.fault or f"{losses.who(loss)} {loss.summary}")

    def _begin(self, loss: Loss) -> None:
        attempt = self._attempt
        attempt.progress.loss, self._deadline = loss, self._clock() + self._config.drain_timeout
        if not attempt.notice:  # A node that goes in its drain was terminated, and has not failed.
            attempt.lost_at = self._clock()
        console.say(
            f"{losses.who(loss)} {loss.summary}; waiting up to {self._config.drain_timeout:g}s for a save"
        )
        for connection, rank in list(self._ranks.items()):
            if rank not in loss.ranks or loss.summary == losses.FAILED:
                connection.send(Lost(loss))
            elif process := proc.find(connection.pid):  # Stopped, it would outlast the launcher's SIGTERM.
                process.send(signal.SIGKILL)
