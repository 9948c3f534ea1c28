"""Carries the ranks' exchanges: every rank offers a value, and each gets all the distinct ones."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..links.ranks import RankConnection
from ..protocol.peer_link import NodeOffer
from ..protocol.rank_link import Exchanged, Offer
from .peers import Peers


@dataclass
class _Pending:
    offer: Offer  # The first one gives the name and the world.
    values: set[str] = field(default_factory=set)
    waiting: list[RankConnection] = field(default_factory=list)


class Exchanges:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._pending: dict[str, _Pending] = {}
        self._uses: Counter[tuple[object, str]] = Counter()

    def offer(self, connection: RankConnection, rank: object, offer: Offer) -> None:
        offer = replace(offer, local=offer.local and not self._peers.are_tasks)
        # A name can come again, as from a worker that runs two scripts in turn, so its uses are numbered.
        self._uses[rank, offer.name] += 1
        pending = self._pending.setdefault(f"{self._uses[rank, offer.name]} {offer.name}", _Pending(offer))
        pending.values.add(offer.value)
        pending.waiting.append(connection)
        self.settle()

    def settle(self) -> None:
        """Answers the exchanges that can be answered, and tells the hub of the rest."""
        peers = self._peers
        told = {answer.name: answer.values for answer in peers.job.exchanged}
        for key, pending in list(self._pending.items()):
            local, values = pending.offer.local, None
            if local and len(pending.waiting) >= pending.offer.world and not peers.broken:
                values = tuple(sorted(pending.values))
            elif not local and key in told:
                values = told[key]
            elif not (peers.broken or (peers.unreachable and not local)):
                continue
            for connection in self._pending.pop(key).waiting:
                connection.send(Exchanged(pending.offer.name, values))
        offers = (
            NodeOffer(key, tuple(sorted(pending.values)), len(pending.waiting), pending.offer.world)
            for key, pending in self._pending.items()
            if not pending.offer.local
        )
        peers.tell(offers=tuple(offers))
