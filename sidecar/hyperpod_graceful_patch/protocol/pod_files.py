"""The paths on a pod's shared volume."""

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
