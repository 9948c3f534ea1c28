"""What torchrun and the parent say to each other. Both run the same copy of the patch.

torchrun asks before each step that could hurt a drain, and waits for Go. To hold its monitor loop the
parent simply does not answer, so torchrun's other threads go on serving the store and copying logs.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Launching:
    """Asks to join a rendezvous."""

    most_nodes: int


@dataclass(frozen=True)
class RendezvousFailed:
    """Asks to raise the error."""

    error: str


@dataclass(frozen=True)
class Starting:
    """Asks to start the workers."""

    number: int
    nodes: int
    node_rank: int
    master: str
    port: int  # of the job link, or 0 if node rank 0 has published none


@dataclass(frozen=True)
class WorkerStatus:
    local_rank: int
    rank: int
    pid: int
    code: int | None = None


@dataclass(frozen=True)
class Workers:
    """Asks to go on after the workers have started or one has exited, or else to stop them."""

    workers: tuple[WorkerStatus, ...]
    next_step: Literal["monitor", "stop", "resize"]


@dataclass(frozen=True)
class Signalled:
    """torchrun itself got SIGTERM or SIGINT. This needs no answer."""

    name: str


@dataclass(frozen=True)
class Go:
    """It carries what this node publishes if it becomes node rank 0."""

    number: int = 0
    port: int = 0


@dataclass(frozen=True)
class Draining:
    """The attempt is ending, so no newcomer may join it."""


@dataclass(frozen=True)
class Leave:
    """torchrun is to exit, or to start afresh. Neither closes the rendezvous or spends a restart."""

    restart: bool
    seconds: float  # for which it may wait for the nodes that still need its store


FROM_TORCHRUN = (Launching, RendezvousFailed, Starting, Workers, Signalled)
FROM_PARENT = (Go, Draining, Leave)
