"""What a pod says about its training. Times named `at`, `began` or `ended` are by the pod's own clock."""

from dataclasses import dataclass, field

TAG = "[hyperpod-graceful]"

# The detail for a command that fails before any agent has started. It leaves no record, so that the
# kubelet puts the log's last lines, the closing line among them, in the termination message.
COMMAND_ENDED = "the command ended before the agent started"


# The kinds of Incident.
CHECKPOINT_PASSED_BY = "checkpoint-passed-by"
INEXACT_RESUME = "inexact-resume"
TIMED_SAVE_FAILED = "timed-save-failed"
RANK_LOST = "rank-lost"

# The verdicts of a resume. The last two go on with a colon and the reason.
CHECKED, UNCHECKED, INEXACT = "checked", "unchecked", "inexact"
COMPLETED_NOTE = "hyperpod-graceful.completed"  # in the checkpoints of a job that has completed


@dataclass(frozen=True)
class Failure:
    """Of several in one attempt, the first is the one with the least (is_secondary, elapsed)."""

    kind: str  # "exception", "exit", "signal", "oom", "log-rule", "fault", "lost" or "deadline"
    summary: str  # such as "raised OSError"; it holds no text from the script or its log
    message: str  # such as "OSError: shard 17 is truncated"
    pod: str
    at: float
    elapsed: float  # seconds into the attempt, by the clock of node rank 0 wherever that could be asked
    rank: int | None = None  # the global one
    # A secondary failure, such as a collective's timeout, only shows that a rank was lost.
    is_secondary: bool = field(default=False, metadata={"key": "effect"})
    lines: tuple[str, ...] = ()  # the last lines of its traceback, stack or log


@dataclass(frozen=True)
class Checkpoint:
    """One that every rank has finished."""

    step: int
    path: str
    seconds: float  # that the save took
    at: float = 0.0
    reason: str = "periodic"  # or "drain", "request", "timer", "failure" or "end"
    # The training since the checkpoint before it, or since the loop began.
    seconds_of_work_saved: float = field(default=0.0, metadata={"key": "kept"})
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
    by: str | None = None  # "transformers", "lightning", "resumable", "loop" (should_save) or "handler"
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
