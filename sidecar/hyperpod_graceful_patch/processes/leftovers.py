"""What the workers leave running. It may be uploading a checkpoint, or be a pool with nothing to do."""

import signal
import time
from collections.abc import Callable

from .. import console, waiting
from . import ranks
from .proc import Process

QUIET_SECONDS = 10.0
# Less than both of these in that time is a trickle, such as a dashboard's polling.
_WORK_CPU_SECONDS = 0.2
_WORK_BYTES = 100_000
_HELPER_SECONDS = 2.0
_PERIOD = 0.05


def wait(find: Callable[[], list[Process]], deadline: Callable[[], float]) -> None:
    """Returns when they have all gone, or at the deadline. Once all are quiet, they get SIGTERM."""
    if waiting.until(lambda: not find(), min(deadline(), time.monotonic() + 1), 0.02):
        return
    console.say(f"the workers have exited; waiting for what they started: {names(find())}")
    activity, told = _Activity(), dict[Process, float]()
    while (found := find()) and time.monotonic() < deadline():
        if activity.quiet_for(found) >= QUIET_SECONDS:
            _end_idlers(found, told)
        time.sleep(_PERIOD)
    if found:
        console.say(f"killing at the deadline: {names(found)}")


def names(found: list[Process]) -> str:
    return ", ".join(f"{process.name!r} (pid {process.pid})" for process in found[:8])


def _end_idlers(found: list[Process], told: dict[Process, float]) -> None:
    if new := [process for process in found if process not in told]:
        if not told:
            console.say(f"sending SIGTERM to what has been idle for {QUIET_SECONDS:g}s: {names(new)}")
        for process in new:
            told[process] = time.monotonic()
            process.send(signal.SIGTERM)
    # A forked pool inherits its rank's handler, which only sets a flag. With the rank gone it has no work.
    for process in found:
        if time.monotonic() - told[process] > _HELPER_SECONDS and ranks.is_helper(process):
            process.send(signal.SIGKILL)


class _Activity:
    """Judges the processes together, because one that waits may be serving one that works."""

    def __init__(self) -> None:
        self._usage: dict[Process, tuple[float, int]] = {}
        self._cpu, self._bytes = 0.0, 0
        self._worked_at = time.monotonic()

    def quiet_for(self, found: list[Process]) -> float:
        usage = {each: (each.cpu_seconds(), each.io_bytes()) for each in found}
        for key in usage.keys() & self._usage.keys():
            self._cpu += max(0.0, usage[key][0] - self._usage[key][0])
            self._bytes += max(0, usage[key][1] - self._usage[key][1])
        self._usage = usage
        if self._cpu >= _WORK_CPU_SECONDS or self._bytes >= _WORK_BYTES:
            self._cpu, self._bytes, self._worked_at = 0.0, 0, time.monotonic()
        return time.monotonic() - self._worked_at
