"""What the operator, the sidecar, the entrypoint, the patch and the ranks agree on.

A pod outlives an upgrade of the operator, and `inject` output is kept in git. So names here never
change meaning, fields are only ever added, and readers ignore what they do not know.
`codec.py` turns the messages into JSON, with camelCase keys, and back.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from .variables import CHECKPOINT as CHECKPOINT
from .variables import DRAIN_SIGNAL as DRAIN_SIGNAL
from .variables import DRAIN_TIMEOUT as DRAIN_TIMEOUT
from .variables import GANG as GANG
from .variables import LAUNCHER as LAUNCHER
from .variables import POD_NAME as POD_NAME
from .variables import RANK_SOCKET as RANK_SOCKET
from .variables import RECORD as RECORD
from .variables import RUN_ID as RUN_ID
from .variables import STACKS as STACKS
from .variables import STATE as STATE

VERSION = 1
TAG = "[hyperpod-graceful]"

# Text that a program uses, such as a path, arrives unchanged. A plain `str` is made fit for a log.
Verbatim = Annotated[str, "verbatim"]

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

# The sidecar's environment.
HOST = "HYPERPOD_GRACEFUL_HOST"
PORT = "HYPERPOD_GRACEFUL_PORT"
TOKEN = "HYPERPOD_GRACEFUL_TOKEN"
TRAINER = "HYPERPOD_GRACEFUL_TRAINER"
AGENT_PORT = "HYPERPOD_GRACEFUL_AGENT_PORT"
DRAIN_AFTER = "HYPERPOD_GRACEFUL_DRAIN_AFTER"  # seconds after the pod starts terminating, or NEVER
NEVER = "never"

# The sidecar's HTTP API. A sidecar of version 0.1 answers 404 for the last two routes.
DEFAULT_PORT = 17070  # below the ephemeral range, also where jobs widen that to 20000
STATE_ROUTE = "/v1/state"  # GET gives a SidecarState
NOTICE_ROUTE = "/v1/notice"  # POST takes a Notice and gives a Delivery
REPORT_ROUTE = "/v1/report"  # GET gives a PodReport of at most MOST_REPORT_BYTES
SAVE_ROUTE = "/v1/checkpoint"  # POST takes a SaveNow and gives a Delivery
MOST_REPORT_BYTES = 128 * 1024
ANY_ATTEMPT = "*"  # in a notice, it means that the job is being suspended
NOTICE_SECONDS = 30.0  # how long a notice is valid

LINK_ROUTE = "/hyperpod-graceful/v1/link"  # on the agent's own port: PeerStates up, JobStates down

DEFAULT_AGENT_PORT = 8080
DEFAULT_LINK_PORT = 17071  # What the injection gives a pod with no agent as variables.LINK_PORT.
DEFAULT_DRAIN_TIMEOUT = 25.0
DEFAULT_CHECKPOINT_DRAIN_TIMEOUT = 300.0

# The entrypoint's detail for a command that fails before any agent has started. It leaves no record, so
# that the kubelet puts the log's last lines, the closing line among them, in the termination message.
COMMAND_ENDED = "the command ended before the agent started"


# The kinds of Incident.
CHECKPOINT_PASSED_BY = "checkpoint-passed-by"
INEXACT_RESUME = "inexact-resume"
TIMED_SAVE_FAILED = "timed-save-failed"

TIMED = "timed-"  # starts the id of a request that the timer has made
RESTART = "restart-"  # starts the id of a request that every rank start its script again; a plan follows
# The verdicts of a resume. The last two go on with a colon and the reason.
CHECKED, UNCHECKED, INEXACT = "checked", "unchecked", "inexact"
COMPLETED_NOTE = "hyperpod-graceful.completed"  # in the checkpoints of a job that has completed


# What a pod says about its training. Times named `at`, `began` or `ended` are by the pod's own clock.


@dataclass(frozen=True)
class Failure:
    """Of several in one attempt, the first is the one with the least (effect, elapsed)."""

    kind: str  # "exception", "exit", "signal", "oom", "log-rule", "fault" or "deadline"
    summary: str  # such as "raised OSError"; it holds no text from the script or its log
    message: str  # such as "OSError: shard 17 is truncated"
    pod: str
    at: float
    elapsed: float  # seconds into the attempt, by the clock of node rank 0 wherever that could be asked
    rank: int | None = None  # the global one
    effect: bool = False  # A secondary failure, such as a collective's timeout, only shows a lost rank.
    lines: tuple[str, ...] = ()  # the last lines of its traceback, stack or log


@dataclass(frozen=True)
class Checkpoint:
    """One that every rank has finished."""

    step: int
    path: str
    seconds: float  # that the save took
    at: float = 0.0
    reason: str = "periodic"  # or "drain", "request", "timer" or "end"
    kept: float = 0.0  # seconds of training since the checkpoint before it, or since the loop began
    loop: str | None = None  # tells the training loops of a script apart, and is the same at each start


@dataclass(frozen=True)
class Incident:
    """Something that cost work or may have, which the job's owner must hear of. A rank sends it, too."""

    kind: str  # one of those above; a reader shows a kind that it does not know all the same
    text: str


@dataclass(frozen=True)
class SaveResult:
    """The answer to a SaveNow: a checkpoint, or why there is none."""

    id: str
    checkpoint: Checkpoint | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Protection:
    """Whether a preemption would keep the work."""

    protected: bool
    by: str | None = None  # "transformers", "lightning", "loop" (a loop of its own) or "handler"
    warnings: tuple[str, ...] = ()  # there can be some for a job that is protected


@dataclass(frozen=True)
class AttemptReport:
    key: str  # the same on all pods of the attempt; a resumed or resized job can use a key again
    number: int
    nodes: int
    node_rank: int
    began: float
    ended: float | None = None
    outcome: str | None = None  # once it has ended: "completed", "failed", "interrupted" or "timed-out"
    detail: str = ""  # it can hold an exception's message
    failure: Failure | None = None  # the first of the whole attempt, as far as this pod has heard
    drain_began: float | None = None
    preempted: bool = False  # a pod's termination or a suspension cut its training short
    resumed_step: int | None = None
    checkpoints: tuple[Checkpoint, ...] = ()  # the latest few, oldest first
    resume_check: str | None = None  # the verdict
    fresh_loops: tuple[str, ...] = ()  # the Checkpoint.loop of each loop that found no checkpoint of its run
    incidents: tuple[Incident, ...] = ()  # the first few
    saving_seconds: float = 0.0  # that all its checkpoints took, also those that are no longer listed


@dataclass(frozen=True)
class PodReport:
    """Every pod of an attempt reports the same checkpoints and save results, so it is enough to ask one."""

    state: str | None = None  # as in SidecarState
    attempts: tuple[AttemptReport, ...] = ()  # the latest few, oldest first
    protection: Protection | None = None  # None until training has shown it
    saves: tuple[SaveResult, ...] = ()  # the latest few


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
    checkpoint: Checkpoint | None = None  # what the drain saved
    handled: bool | None = None  # whether every rank that got the drain signal had a handler for it
    report: AttemptReport | None = None  # of the latest attempt, with as many lines as fit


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
    at: float  # a pod of version 0.1 compares this with its own clock
    age: float | None = None  # seconds since `at`; with this, clocks do not matter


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
    pass


@dataclass(frozen=True)
class HookExpected:
    """The training container has a preStop hook of the user's, which may stop the workers."""


# From a rank to its supervisor.


@dataclass(frozen=True)
class Announce:
    """Who a Python below a worker is, by its launcher's variables. `rank/announce.py` writes the JSON."""

    # It repeats "importing" while it loads modules. "joined" and "left" are about torch's process group.
    stage: Literal["started", "importing", "joined", "left"]
    rank: int | None = None
    world: int | None = None
    restart: int | None = None
    local_rank: int | None = None
    local_world: int | None = None
    node_rank: int | None = None
    nodes: int | None = None
    master: str | None = None
    master_port: int | None = None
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
class Risk:
    """An early warning. The supervisor prints each text once, however many ranks send it."""

    text: str
    protected: bool = False  # whether a preemption would keep the work all the same


@dataclass(frozen=True)
class Say:
    """A line for the trainer's log. The supervisor prints each text once an attempt."""

    text: str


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


# From the supervisor to a rank.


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


# The job link. Each message is its sender's whole state, so a new connection needs no replay.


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

    run: str  # It is empty if the pod was given no run id.
    attempt: str
    node: int
    clock: float = 0.0  # seconds into the attempt when this was sent
    alive: bool = True  # All the pod's workers are running.
    notice: str | None = None
    suspended: bool = False  # The notice is of a suspension.
    fault: str | None = None
    cannot_save_reason: str | None = field(default=None, metadata={"key": "outsider"})
    stop_seen: bool = False  # The pod was told to stop, and asks for a roll call.
    present: bool = False  # This is the pod's answer to the roll call.
    offers: tuple[NodeOffer, ...] = ()
    save_requests: tuple[str, ...] = ()
    failure: Failure | None = None
    hub_id: str | None = None  # It names the hub that this pod has joined, so that no other admits it.


@dataclass(frozen=True)
class JobState:
    """From the hub to every pod."""

    notice: str | None = None
    suspended: bool = False
    fault: str | None = None  # with this, a notice or a /stop starts no drain
    broken: str | None = None  # with this, no checkpoint can become whole
    leaving: bool = False  # the hub's own workers are ending, so the link's end is no loss
    roll_call: Literal["open", "failed"] | None = None  # A roll call that succeeds ends in a notice.
    hub_id: str | None = None  # It is new for each attempt, whereas the attempt's key can come again.
    exchanged: tuple[Exchanged, ...] = ()  # the latest few
    save_requests: tuple[str, ...] = ()
    failure: Failure | None = None
