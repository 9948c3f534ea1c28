"""What the operator, the sidecar, the launcher and the patch agree on.

A pod outlives an upgrade of the operator, and `inject` output is kept in git. So names here never
change meaning, fields are only ever added, and readers ignore what they do not know.
`codec.py` turns the messages into JSON, with camelCase keys, and back.
"""

from dataclasses import dataclass
from typing import Literal

VERSION = 1
TAG = "[hyperpod-graceful]"

# The pod's shared volume.
POD_ROOT = "/hyperpod-graceful"
POD_PATCH = f"{POD_ROOT}/patch"
POD_BOOT = f"{POD_PATCH}/boot"
POD_LAUNCHER = f"{POD_PATCH}/launch.sh"
POD_STATE = f"{POD_ROOT}/state"
POD_PYTHONPATH = f"{POD_ROOT}/recorded-pythonpath"

# Files in the state folder. The header of launch.sh says who writes and reads each.
POD_GOING = "pod-going"
STOP = "stop"
AGENT = "agent"
STOCK = "stock"
HOOK = "hook"
RESULT = "result"
SOCKET = "sidecar.sock"

# The training container's environment.
STATE = "HYPERPOD_GRACEFUL_STATE"
DRAIN_TIMEOUT = "HYPERPOD_GRACEFUL_DRAIN_TIMEOUT"
DRAIN_SIGNAL = "HYPERPOD_GRACEFUL_DRAIN_SIGNAL"
GANG = "HYPERPOD_GRACEFUL_GANG"
RECORD = "HYPERPOD_GRACEFUL_RECORD"
LAUNCHER = "HYPERPOD_GRACEFUL_LAUNCHER"  # "PID START", set by a launcher that stays

# The sidecar's environment.
HOST = "HYPERPOD_GRACEFUL_HOST"
PORT = "HYPERPOD_GRACEFUL_PORT"
TOKEN = "HYPERPOD_GRACEFUL_TOKEN"
TRAINER = "HYPERPOD_GRACEFUL_TRAINER"
AGENT_PORT = "HYPERPOD_GRACEFUL_AGENT_PORT"
DRAIN_AFTER = "HYPERPOD_GRACEFUL_DRAIN_AFTER"  # seconds after the pod starts terminating, or NEVER
NEVER = "never"

# The sidecar's HTTP API.
DEFAULT_PORT = 17070  # below the ephemeral range, also where jobs widen that to 20000
STATE_ROUTE = "/v1/state"  # GET gives a SidecarState
NOTICE_ROUTE = "/v1/notice"  # POST takes a Notice and gives a Delivery
ANY_ATTEMPT = "*"  # in a notice, it means that the job is being suspended
NOTICE_SECONDS = 30.0  # how long a notice is valid

DEFAULT_AGENT_PORT = 8080
DEFAULT_DRAIN_TIMEOUT = 25.0


@dataclass(frozen=True)
class OutcomeRecord:
    """The training container's termination message, of at most 4 KiB."""

    outcome: str
    exit: int | None = None
    seconds: float | None = None
    detail: str = ""
    cause: str | None = None
    rank: int | None = None  # the node rank
    attempt: int | None = None
    training: str | None = None  # the key of the attempt that was training when termination began


# Between the operator and a sidecar, which passes a Notice on to the agent.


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


@dataclass(frozen=True)
class Terminate:
    pass
