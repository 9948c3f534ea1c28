"""The variables of the training container. Every rank imports this, so it imports nothing itself."""

# Set by the injection, or by `run`.
STATE = "HYPERPOD_GRACEFUL_STATE"
DRAIN_TIMEOUT = "HYPERPOD_GRACEFUL_DRAIN_TIMEOUT"
DRAIN_SIGNAL = "HYPERPOD_GRACEFUL_DRAIN_SIGNAL"
GANG = "HYPERPOD_GRACEFUL_GANG"
CHECKPOINT = "HYPERPOD_GRACEFUL_CHECKPOINT"  # "auto", or else it is off
RUN_ID = "HYPERPOD_GRACEFUL_RUN_ID"  # without it, the agent makes one up for its ranks
JOB = "HYPERPOD_GRACEFUL_JOB"  # the job's UID; several jobs can share a run id
POD_NAME = "HYPERPOD_GRACEFUL_POD"  # without it, the host name serves
TRACE = "HYPERPOD_GRACEFUL_TRACE"  # from `rehearse`: the folder in which the ranks record their steps
TRACE_STEPS = "HYPERPOD_GRACEFUL_TRACE_STEPS"  # "N,K": save at step N (0 is never) and record K steps
RECORD = "HYPERPOD_GRACEFUL_RECORD"
LAUNCHER = "HYPERPOD_GRACEFUL_LAUNCHER"  # "PID START", set by a launcher that stays

# Set by the agent for its workers.
RANK_SOCKET = "HYPERPOD_GRACEFUL_RANK_SOCKET"  # the name of an abstract Unix socket
STACKS = "HYPERPOD_GRACEFUL_STACKS"  # the file that a rank writes its stack to when it is asked

# Signals that nothing else uses, by number because the C libraries disagree on SIGRTMIN.
STACK_SIGNAL = 57  # a Python below a worker writes its stack; a helper, such as a pool's worker, ignores it
HOLD_SIGNAL = 58  # its main thread stops for good
HOLD_AT_WAIT_SIGNAL = 59  # the same, but only when it next waits for a child
