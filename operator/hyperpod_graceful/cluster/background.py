"""Runs tasks in the background, and logs those that fail."""

import asyncio
import logging
from collections.abc import Coroutine

log = logging.getLogger(__name__)

_running: dict["asyncio.Task[object]", bool] = {}  # The event loop holds its tasks only weakly.


def spawn(work: Coroutine[object, object, object], awaited: bool = True) -> None:
    task = asyncio.create_task(work)
    _running[task] = awaited
    task.add_done_callback(_finished)


async def settle(seconds: float) -> None:
    """Waits up to `seconds` for the tasks that were spawned with `awaited`."""
    if tasks := [task for task, awaited in _running.items() if awaited]:
        await asyncio.wait(tasks, timeout=seconds)


def _finished(task: "asyncio.Task[object]") -> None:
    del _running[task]
    if not task.cancelled() and task.exception():
        log.error("a background task failed", exc_info=task.exception())
