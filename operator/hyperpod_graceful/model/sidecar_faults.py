"""Reads from a pod's status why one of our init containers keeps it from starting."""

from dataclasses import dataclass
from typing import Literal

from hyperpod_graceful.model.names import Json
from hyperpod_graceful_patch.protocol.codec import printable

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CREATE_FAILURES = {"CreateContainerError", "CreateContainerConfigError"}
_WRONG_ARCHITECTURE = ("exec format error", "no match for platform", "no matching manifest")
_CRASHES = 2  # A single crash may not recur, so it is not yet a fault.


@dataclass(frozen=True, slots=True)
class SidecarFault:
    kind: Literal["architecture", "pull", "hook", "crash"]
    cause: str


def read_fault(container: Json, status: Json) -> SidecarFault | None:
    """The fault of one of our init containers, in a pod whose trainer has never started."""
    name, image, state = container["name"], container.get("image"), status.get("state") or {}
    waiting = state.get("waiting") or {}
    end = state.get("terminated") or (status.get("lastState") or {}).get("terminated") or {}
    done = not container.get("restartPolicy") and (state.get("terminated") or {}).get("exitCode") == 0
    if status.get("started") or done:
        return None
    words = printable(f"{waiting.get('message') or ''} {end.get('message') or ''}".strip())
    if any(sign in words for sign in _WRONG_ARCHITECTURE):
        return SidecarFault("architecture", f"the image {image} is not built for its node's architecture")
    if waiting.get("reason") in _PULL_FAILURES:
        return SidecarFault("pull", f"the image {image} cannot be pulled")
    if waiting.get("reason") in _CREATE_FAILURES:
        return SidecarFault("crash", f"the container {name} cannot be created: {words[:300]}")
    if status.get("restartCount", 0) < _CRASHES and waiting.get("reason") != "CrashLoopBackOff":
        return None
    # The kubelet stops a container whose hook has failed, and the sidecar answers that with exit 0.
    if waiting.get("reason") == "PostStartHookError" or (
        container.get("lifecycle") and not end.get("exitCode")
    ):
        return SidecarFault("hook", f"the postStart hook of the container {name} keeps failing")
    if not end.get("exitCode"):
        return None
    how = f"exit {end['exitCode']}, {end.get('reason') or 'no reason'}"
    return SidecarFault("crash", f"the container {name} keeps crashing ({how})")
