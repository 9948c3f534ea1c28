"""What the workers leave running. It may be uploading a checkpoint, or be a pool with nothing to do."""

import signal
import time
from collections.abc import Callable

from .. import console, waiting
from . import ranks
from .proc import Process, Usage

QUIET_SECONDS = 10.0
# Less than this in that time is a trickle, such as a dashboard's polling.
_WORK_CPU_SECONDS = 0.2
_WORK_BYTES = 100_000
# Starting a program takes CPU and reads libraries, so a loop of short commands would always look busy.
# What such commands write counts in full, and the rest only by this share.
_SHORT_COMMAND_SECONDS = 2.0
_SHORT_COMMAND_SHARE = 0.05
_HELPER_SECONDS = 2.0
_KILL_SECONDS = 1.0  # A process that is stuck in a driver never dies, and must not keep the pod.
_PERIOD = 0.05


def wait(find: Callable[[], list[Process]], deadline: Callable[[], float]) -> None:
    """Returns when they have all gone, or at the deadline. Once all are quiet, they get SIGTERM."""
    if waiting.until(lambda: not find(), min(deadline(), time.monotonic() + 1), 0.02):
        return
    console.say(f"the workers have exited; waiting for what they started: {_names(find())}")
    activity, told = Activity(), dict[Process, float]()
    while (found := find()) and time.monotonic() < deadline():
        if activity.quiet_for(found) >= QUIET_SECONDS:
            _end_idlers(found, told)
        time.sleep(_PERIOD)
    if found:
        console.say(f"killing at the deadline: {_names(found)}")


def kill(find: Callable[[], list[Process]]) -> None:
    def all_gone() -> bool:
        survivors = find()
        for process in survivors:
            process.send(signal.SIGKILL)
        return not survivors

    if not waiting.until(all_gone, time.monotonic() + _KILL_SECONDS):
        console.say(f"giving up on what SIGKILL does not end: {_names(find())}")


def _names(found: list[Process]) -> str:
    return ", ".join(f"{process.name!r} (pid {process.pid})" for process in found[:8])


def _end_idlers(found: list[Process], told: dict[Process, float]) -> None:
    if new := [process for process in found if process not in told]:
        if not told:
            console.say(f"sending SIGTERM to what has been idle for {QUIET_SECONDS:g}s: {_names(new)}")
        for process in new:
            told[process] = time.monotonic()
            process.send(signal.SIGTERM)
    # A forked pool inherits its rank's handler, which only sets a flag. With the rank gone it has no work.
    for process in found:
        if time.monotonic() - told[process] > _HELPER_SECONDS and ranks.is_helper(process):
            process.send(signal.SIGKILL)


class Activity:
    """Judges the processes together, because one that waits may be serving one that works."""

    def __init__(self) -> None:
        self._seen: dict[Process, tuple[float, float]] = {}  # When each was first seen, and its work so far.
        self._work = 0.0
        self._worked_at = time.monotonic()

    def quiet_for(self, found: list[Process]) -> float:
        now, before, self._seen = time.monotonic(), self._seen, {}
        for process in found:
            work = _work(process.usage())
            since, earlier = before.get(process, (now, work))
            self._seen[process] = since, work
            if now - since >= _SHORT_COMMAND_SECONDS:  # A short command is counted with its parent.
                self._work += max(0.0, work - earlier)
        if self._work >= 1:
            self._work, self._worked_at = 0.0, now
        return now - self._worked_at


def _work(usage: Usage) -> float:
    """In units of the least that counts as work."""
    cpu = usage.cpu_seconds + _SHORT_COMMAND_SHARE * usage.childrens_cpu_seconds
    read = usage.bytes_read + _SHORT_COMMAND_SHARE * usage.childrens_bytes_read
    return cpu / _WORK_CPU_SECONDS + (read + usage.all_bytes_written) / _WORK_BYTES
