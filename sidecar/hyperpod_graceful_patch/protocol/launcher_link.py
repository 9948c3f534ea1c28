"""What every launcher with our hooks and the parent say to each other. Both run one copy of the patch.

A launcher keeps one connection open for orders, and makes a new one for each question. Its own questions are
in its folder's `messages.py`.
"""

from dataclasses import dataclass

from .codec import Verbatim


@dataclass(frozen=True)
class Hello:
    launcher: str  # The name of its folder.


@dataclass(frozen=True)
class Unknown:
    """The launcher is not as the patch knows it, and runs as stock."""

    why: str


@dataclass(frozen=True)
class WorkerStatus:
    local_rank: int
    pid: int
    code: int | None = None
    rank: int | None = None
    logs: tuple[Verbatim, ...] = ()


@dataclass(frozen=True)
class Welcome:
    """The parent follows this launcher from now on."""


@dataclass(frozen=True)
class Leave:
    """The launcher is to exit, or to start afresh. It unwinds nothing."""

    restart: bool
    seconds: float  # For this long it may wait for other nodes that still need it.
