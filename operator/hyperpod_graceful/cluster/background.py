"""Tasks that nobody awaits."""

import asyncio
import logging
from collections.abc import Coroutine

log = logging.getLogger(__name__)

_running: set["asyncio.Task[None]"] = set()  # the event loop holds its tasks only weakly


def spawn(work: Coroutine[object, object, None]) -> None:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)


async def settle(seconds: float) -> None:
    """Gives what is under way a moment to finish."""
    if _running:
        await asyncio.wait(_running, timeout=seconds)


def _finished(task: "asyncio.Task[None]") -> None:
    _running.discard(task)
    if not task.cancelled() and task.exception():
        log.error("a background task failed", exc_info=task.exception())
