"""What the operator, the sidecar, the launcher and the patch agree on.

A pod outlives an upgrade of the operator, and `inject` output is kept in git. So names here never
change meaning, fields are only ever added, and readers ignore what they do not know.
"""

VERSION = 1
TAG = "[hyperpod-graceful]"

# The pod's shared volume.
POD_ROOT = "/hyperpod-graceful"
POD_PATCH = f"{POD_ROOT}/patch"
POD_BOOT = f"{POD_PATCH}/boot"
POD_LAUNCHER = f"{POD_PATCH}/launch.sh"
POD_STATE = f"{POD_ROOT}/state"
POD_PYTHONPATH = f"{POD_ROOT}/recorded-pythonpath"

# Files in the state folder. The shell scripts use the same names.
POD_GOING = "pod-going"  # from the sidecar's preStop hook; its age counts towards the deadline
STOP = "stop"  # the launcher was signalled
AGENT = "agent"  # "PID START" of the patched agent
STOCK = "stock"  # the patch stepped aside, and why
HOOK = "hook"  # "PID START" of a preStop hook that waits for the drain
RESULT = "result"  # for the launcher: the exit code, and whom to wait for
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
DRAIN_AFTER = "HYPERPOD_GRACEFUL_DRAIN_AFTER"  # seconds after the pod starts going, or NEVER
NEVER = "never"

# The sidecar's HTTP API.
DEFAULT_PORT = 17070  # below the ephemeral range, also where jobs widen that to 20000
STATE_ROUTE = "/v1/state"
NOTICE_ROUTE = "/v1/notice"
ANY_ATTEMPT = "*"
NOTICE_SECONDS = 30.0  # how long a peer notice is valid

DEFAULT_AGENT_PORT = 8080
DEFAULT_DRAIN_TIMEOUT = 25.0
