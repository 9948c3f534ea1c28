"""What a sidecar says to the operator over HTTP, and to the parent over a Unix socket."""

from dataclasses import dataclass
from typing import Literal

from .records import PodReport

# The sidecar's HTTP API.
DEFAULT_PORT = 17070  # below the ephemeral range, also where jobs widen that to 20000
STATE_ROUTE = "/v1/state"  # GET gives a SidecarState
NOTICE_ROUTE = "/v1/notice"  # POST takes a Notice and gives a Delivery
REPORT_ROUTE = "/v1/report"  # GET gives a PodReport of at most MOST_REPORT_BYTES
SAVE_ROUTE = "/v1/checkpoint"  # POST takes a SaveNow and gives a Delivery
MOST_REPORT_BYTES = 128 * 1024
ANY_ATTEMPT = "*"  # in a notice, it means that the job is being suspended
NOTICE_SECONDS = 30.0  # how long a notice is valid


# Between the operator and a sidecar, which passes Notice and SaveNow on to the agent.


@dataclass(frozen=True)
class SidecarState:
    agent: Literal["none", "patched", "unpatched"]
    state: str | None
    rank: int | None
    attempt: int | None
    training: str | None  # the key of the attempt whose peers depend on this pod's workers


@dataclass(frozen=True)
class Notice:
    """Says that an attempt cannot complete, because one of its pods is terminating."""

    attempt: str
    why: str
    at: float
    age: float | None = None  # The seconds since `at`. The pod goes by this, so clocks need not agree.


@dataclass(frozen=True)
class SaveNow:
    """Any one pod of the attempt tells the others. An id that comes again changes nothing."""

    id: str
    why: str


@dataclass(frozen=True)
class Delivery:
    delivered: bool  # false if no agent is connected to the sidecar


# Between the sidecar and the agent.


@dataclass(frozen=True)
class AgentState:
    """The agent's whole state, so the latest message is all that a restarted sidecar needs."""

    state: str
    text: str  # for the sidecar's log
    at: float = 0.0
    rank: int | None = None
    attempt: int | None = None
    training: str | None = None
    ranks: int | None = None
    nproc_per_node: str | None = None
    report: PodReport | None = None


@dataclass(frozen=True)
class Terminate:
    cause: str = "pod deletion"


@dataclass(frozen=True)
class HookExpected:
    """The training container has a preStop hook of the user's, which may stop the workers."""
