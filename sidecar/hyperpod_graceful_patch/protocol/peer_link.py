"""What the pods of one attempt say to each other over the job link.

Each message is its sender's whole state, so a new connection needs no replay.
"""

from dataclasses import dataclass
from typing import Literal

from .codec import Verbatim
from .rank_link import Exchanged, Loss, Rescued
from .records import Failure


@dataclass(frozen=True)
class Greeting:
    """Its form must never change, since it is how pods of two releases find that out."""

    release: str
    nonce: str
    proof: str


@dataclass(frozen=True)
class NodeOffer:
    """The offers of one pod's ranks to an exchange that has no answer yet."""

    name: str
    values: tuple[Verbatim, ...]
    count: int
    world: int


@dataclass(frozen=True)
class PeerState:
    """From each pod to the hub, which is node rank 0."""

    attempt: str
    node: int
    clock: float = 0.0  # seconds into the attempt when this was sent
    alive: bool = True  # All the pod's workers are running.
    notice: str | None = None
    suspended: bool = False  # The notice is of a suspension.
    fault: str | None = None
    cannot_save_reason: str | None = None
    stop_seen: bool = False  # The pod was told to stop, and asks for a roll call.
    present: bool = False  # This is the pod's answer to the roll call.
    offers: tuple[NodeOffer, ...] = ()
    save_requests: tuple[str, ...] = ()
    failure: Failure | None = None
    hub_id: str | None = None  # It names the hub that this pod has joined, so that no other admits it.
    # The rest is for `checkpoint-on-failure`.
    name: str = ""
    followed: tuple[int, ...] = ()  # its ranks, as in rank_link.Followed
    suspect: Loss | None = None  # a rank of its own that is stopped
    loss: Loss | None = None
    rescue: Rescued | None = None


@dataclass(frozen=True)
class JobState:
    """From the hub to every pod."""

    notice: str | None = None
    suspended: bool = False
    fault: str | None = None  # with this, a notice or a /stop starts no drain
    broken: str | None = None  # with this, no checkpoint can become whole
    is_whole: bool = False  # every node of the attempt has joined
    leaving: bool = False  # the hub's own workers are ending, so the link's end is no loss
    roll_call: Literal["open", "failed"] | None = None  # A roll call that succeeds ends in a notice.
    hub_id: str | None = None  # It is new for each attempt, whereas the attempt's key can come again.
    exchanged: tuple[Exchanged, ...] = ()  # the latest few
    save_requests: tuple[str, ...] = ()
    failure: Failure | None = None
    # The rest is for `checkpoint-on-failure`.
    hub_name: str = ""
    hub_followed: tuple[int, ...] = ()
    suspect: Loss | None = None
    loss: Loss | None = None  # the first
    has_survivors: bool = False  # Some pod that is not lost has ranks that are followed.
    rescue: Rescued | None = None
