"""The paths on a pod's shared volume."""

POD_ROOT = "/hyperpod-graceful"
POD_PATCH = f"{POD_ROOT}/patch"
POD_BOOT = f"{POD_PATCH}/boot"
POD_LAUNCHER = f"{POD_PATCH}/launch.sh"
POD_STATE = f"{POD_ROOT}/state"
POD_PYTHONPATH = f"{POD_ROOT}/recorded-pythonpath"

# Files in the state folder.
POD_GOING = "pod-going"  # The sidecar's preStop hook touches it. Its age counts towards the deadline.
PARENT = "parent"  # The parent's "PID START", until it has finished.
HOOK = "hook"  # The "PID START" of prestop.sh, which waits for the drain.
RESULT = "result"  # The parent's exit code, for no_python.sh.
SOCKET = "sidecar.sock"
