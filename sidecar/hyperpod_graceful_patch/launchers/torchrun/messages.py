"""What torchrun and the parent say to each other.

torchrun asks before each step that could hurt a drain, and waits for Go. To hold its monitor loop the
parent simply does not answer, so torchrun's other threads go on serving the store and copying logs.
"""

from dataclasses import dataclass
from typing import Literal

from ...protocol.launcher_link import WorkerStatus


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
class Workers:
    """Asks to go on after the workers have started or one has exited, or else to stop them."""

    workers: tuple[WorkerStatus, ...]
    next_step: Literal["monitor", "stop", "resize"]


@dataclass(frozen=True)
class Signalled:
    """torchrun itself got SIGTERM or SIGINT."""

    name: str


@dataclass(frozen=True)
class Go:
    """It carries what this node publishes if it becomes node rank 0."""

    number: int = 0
    port: int = 0


@dataclass(frozen=True)
class Draining:
    """An order: the attempt is ending, so no newcomer may join it."""


QUESTIONS = (Launching, RendezvousFailed, Starting, Workers, Signalled)
