"""Our environment variables and their defaults. Every rank imports this, so it imports nothing itself."""

# Set by the injection, or by `run`.
STATE = "HYPERPOD_GRACEFUL_STATE"
DRAIN_TIMEOUT = "HYPERPOD_GRACEFUL_DRAIN_TIMEOUT"
DRAIN_SIGNAL = "HYPERPOD_GRACEFUL_DRAIN_SIGNAL"
GANG = "HYPERPOD_GRACEFUL_GANG"
CHECKPOINT = "HYPERPOD_GRACEFUL_CHECKPOINT"  # Any value but "auto" turns it off.
CHECKPOINT_EVERY = "HYPERPOD_GRACEFUL_CHECKPOINT_EVERY"  # "auto" or seconds. Without it, there is no timer.
CHECKPOINT_ON_FAILURE = "HYPERPOD_GRACEFUL_CHECKPOINT_ON_FAILURE"  # Any value but "true" turns it off.
RUN_ID = "HYPERPOD_GRACEFUL_RUN_ID"  # Without it, the parent makes one up for its ranks.
JOB = "HYPERPOD_GRACEFUL_JOB"  # the job's UID; several jobs can share a run id
POD_NAME = "HYPERPOD_GRACEFUL_POD"  # Without it, the host name is used.
TRACE = "HYPERPOD_GRACEFUL_TRACE"  # from `rehearse`: the folder in which the ranks record their steps
TRACE_STEPS = "HYPERPOD_GRACEFUL_TRACE_STEPS"  # "N,K": save at step N (0 is never) and record K steps
TRACE_KILL = "HYPERPOD_GRACEFUL_TRACE_KILL"  # the rank that dies of SIGKILL once it has recorded them
RECORD = "HYPERPOD_GRACEFUL_RECORD"
PARENT, ALWAYS = "HYPERPOD_GRACEFUL_PARENT", "always"  # It has this value unless the job is the agent's.
LINK_PORT = "HYPERPOD_GRACEFUL_LINK_PORT"  # The port of the parent's job link. Without it, we choose one.
LINK_SECRET = "HYPERPOD_GRACEFUL_LINK_SECRET"  # What a peer must prove. Without it, the run id is used.
STAY_TIMEOUT = "HYPERPOD_GRACEFUL_STAY_TIMEOUT"  # The seconds for which a pod waits for a replacement.
TIMED_OUT_EXIT = "HYPERPOD_GRACEFUL_TIMED_OUT_EXIT"  # In place of 124, where that would not be retried.
LOG = "HYPERPOD_GRACEFUL_LOG"  # "debug" shows each decision and each error that we go on after.
PYTHON = "HYPERPOD_GRACEFUL_PYTHON"  # `run` names the interpreter for the parent.

# Set by `sbatch`, for the keeper of the batch script.
SLURM_BIN = "HYPERPOD_GRACEFUL_SLURM_BIN"  # Where Slurm's commands were at submission.
WARNING_SECONDS = "HYPERPOD_GRACEFUL_WARNING_SECONDS"  # As in --signal=TERM@SECONDS.

# Set by that keeper, for our `srun`.
KEEPER = "HYPERPOD_GRACEFUL_KEEPER"  # The job's id and the keeper's pid.
JOURNAL = "HYPERPOD_GRACEFUL_JOURNAL"
SRUN_PYTHON = "HYPERPOD_GRACEFUL_SRUN_PYTHON"
REAL_SRUN = "HYPERPOD_GRACEFUL_REAL_SRUN"
THEIR_BASH_ENV = "HYPERPOD_GRACEFUL_BASH_ENV"

# Set by either, for the parents.
SLURM_STEP, BATCH = "HYPERPOD_GRACEFUL_SLURM_STEP", "batch"  # The id of the parent's step, or that word.
STEP_PORT = "HYPERPOD_GRACEFUL_STEP_PORT"
TASK = "HYPERPOD_GRACEFUL_TASK"  # The task's number, in a step of several.
FOR_TASKS = "SLURM_HYPERPOD_GRACEFUL"  # Assignments for task.sh. With this prefix, no --export drops them.

# Set by an entrypoint script that stays above the parent: its pid.
ENTRYPOINT = "HYPERPOD_GRACEFUL_ENTRYPOINT"

# Set by the parent for its command.
RANK_SOCKET = "HYPERPOD_GRACEFUL_RANK_SOCKET"  # The name of an abstract Unix socket.
STACKS = "HYPERPOD_GRACEFUL_STACKS"  # The file to which a rank writes its stack when it is asked.

# Set by a rank that starts its script again: how often it has, and what for.
RESTART = "HYPERPOD_GRACEFUL_RESTART"

# The sidecar's environment.
HOST = "HYPERPOD_GRACEFUL_HOST"
PORT = "HYPERPOD_GRACEFUL_PORT"
TOKEN = "HYPERPOD_GRACEFUL_TOKEN"
TRAINER = "HYPERPOD_GRACEFUL_TRAINER"
AGENT_PORT = "HYPERPOD_GRACEFUL_AGENT_PORT"
DRAIN_AFTER = "HYPERPOD_GRACEFUL_DRAIN_AFTER"  # seconds after the pod starts terminating, or NEVER
NEVER = "never"

DEFAULT_AGENT_PORT = 8080
DEFAULT_DRAIN_TIMEOUT = 25.0
DEFAULT_CHECKPOINT_DRAIN_TIMEOUT = 300.0
DEFAULT_STAY_TIMEOUT = 1800.0

# Signals that nothing else uses, by number because the C libraries disagree on SIGRTMIN.
STACK_SIGNAL = 57  # A Python below a worker writes its stack. A helper, such as a pool's worker, ignores it.
HOLD_SIGNAL = 58  # That Python's main thread stops.
HOLD_AT_WAIT_SIGNAL = 59  # Its main thread stops when it next waits for a child. Once held, it resumes.
PARK_SIGNAL = 60  # It is never sent. A survivor has Python run its handler, to stop the training thread.
