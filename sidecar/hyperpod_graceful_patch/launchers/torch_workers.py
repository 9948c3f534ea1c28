"""The workers that torch's elastic launcher has started, which both torchrun and the agent are built on."""

from collections.abc import Callable
from typing import Any


def worker_poll(context: Any, local_rank: int) -> Callable[[], int | None]:
    """It gives the worker's exit code as subprocess does, or None while the worker runs."""
    if hasattr(context, "subprocess_handlers"):
        return context.subprocess_handlers[local_rank].proc.poll  # type: ignore[no-any-return]
    process = context._pc.processes[local_rank]  # --run-path uses multiprocessing.
    return lambda: process.exitcode
