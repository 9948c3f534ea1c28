"""What a rank and its parent say to each other."""

from dataclasses import dataclass, field
from typing import Literal

from .codec import Verbatim
from .records import Checkpoint

TIMED = "timed-"  # starts the id of a request that the timer has made
RESTART = "restart-"  # starts the id of a request that every rank start its script again; a plan follows


# From a rank to its parent.


@dataclass(frozen=True)
class Announce:
    """Who a Python below a worker is, by its launcher's variables. `rank/announce.py` writes the JSON."""

    # It repeats "importing" while it loads modules. "joined" and "left" are about torch's process group.
    # "training" is a rank's first word from within a loop of ours.
    stage: Literal["started", "importing", "joined", "left", "training"]
    rank: int | None = None
    world: int | None = None
    local_rank: int | None = None
    launch: str | None = None  # torch's launchers make this differ for each rank and restart


@dataclass(frozen=True)
class Raised:
    """An exception that nothing caught."""

    rank: int | None
    exception: str  # the type's name
    message: str
    lines: tuple[str, ...]
    monotonic: float


@dataclass(frozen=True)
class Imported:
    """The script has imported a framework. With `checkpoint` off, this is all that a rank says of it."""

    framework: str


@dataclass(frozen=True)
class Loop:
    """The rank has entered a training loop, or left it. Inside, it gets SaveRequest and not the signal."""

    state: Literal["training", "finished", "left"]  # "finished" means that it reached its last step
    framework: str  # as in Protection.by
    rank: int
    resumed_step: int | None = None
    folders: tuple[Verbatim, ...] = ()  # the latest checkpoints of a loop that has finished


@dataclass(frozen=True)
class Checked:
    """The ranks have compared themselves with the checkpoint's fingerprint and witness, and train on."""

    verdict: str  # as in AttemptReport.resume_check


@dataclass(frozen=True)
class Fresh:
    """The loop has found no checkpoint of its run, not even a bad one."""

    loop: str  # as in Checkpoint.loop


@dataclass(frozen=True)
class StartupWarning:
    """An early warning. The supervisor prints each text once, however many ranks send it."""

    text: str
    protected: bool = False  # whether a preemption would keep the work all the same


@dataclass(frozen=True)
class LogLine:
    """A line for the trainer's log. The supervisor prints each text once an attempt."""

    text: str
    is_agreed: bool = False  # Rank 0 says the same.


@dataclass(frozen=True)
class Offer:
    """This rank's part of an exchange among all ranks, which the supervisor answers with Exchanged."""

    name: str  # the same on every rank; it may be used again once it has been answered
    value: Verbatim
    world: int  # how many ranks take part
    local: bool = False  # All of them run in this pod, so the job link is not needed
    rank: int | None = None  # the sender, which may not have entered a loop yet


@dataclass(frozen=True)
class SaveDue:
    """A rank's request to all ranks. Rank 0's clock decides for the job when a timed checkpoint is saved."""

    id: str  # of the SaveRequest that all ranks then get; it starts with TIMED or RESTART


@dataclass(frozen=True)
class Saved:
    """From every rank, once the checkpoint is whole."""

    checkpoint: Checkpoint
    requests: tuple[str, ...] = ()  # the ids of the SaveRequests that it answers


@dataclass(frozen=True)
class Declined:
    """The rank does not save for this request."""

    id: str
    why: str
    wants_signal: bool = False  # it stays, and is to get the drain signal; otherwise a stop ends it


@dataclass(frozen=True)
class GotSigterm:
    """A rank in a loop, or a DataLoader's worker, asks what to do about it. The answer is a SigtermAnswer."""

    has_handler: bool  # Whether the script has one of its own.


@dataclass(frozen=True)
class Followed:
    """With `checkpoint-on-failure`: while this holds the rank is told of a loss, and its own end is one."""

    rank: int
    is_followed: bool
    has_survived: bool = False  # It ends now, because of the loss.


@dataclass(frozen=True)
class Rescued:
    """The survivors' save is over."""

    checkpoint: Checkpoint | None = None
    why: str = ""  # there is none


# Both ways.


@dataclass(frozen=True)
class Loss:
    pod: str
    node: int
    ranks: tuple[int, ...]
    summary: str  # as in core/losses.py
    is_whole_node: bool = False


@dataclass(frozen=True)
class Suspect:
    """Asks a rank to call the first of these ranks. It says Lost if there is no answer."""

    loss: Loss


@dataclass(frozen=True)
class Lost:
    """To a rank, it means that training ends here, and that the survivors save what they can."""

    loss: Loss


# From the parent to a rank.


@dataclass(frozen=True)
class SigtermAnswer:
    ignore: bool = False  # It went to every process, and the drain sees to this one.


@dataclass(frozen=True)
class Failed:
    """The parent could not handle the message, so no other answer will come."""


@dataclass(frozen=True)
class SaveRequest:
    """Every rank of the attempt that has entered a loop gets it once."""

    id: str  # "drain" for the one with `stop`
    stop: bool  # exit 143 afterwards
    seconds: float | None = field(default=None, compare=False)  # until a drain's deadline


@dataclass(frozen=True)
class Exchanged:
    name: str
    values: tuple[Verbatim, ...] | None  # the distinct ones, sorted; None if not every rank can take part


@dataclass(frozen=True)
class Broken:
    """A rank or a pod of the attempt is lost, or an agent has faulted. Nothing more may be saved."""

    why: str
