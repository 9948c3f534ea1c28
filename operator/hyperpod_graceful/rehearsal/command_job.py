"""A local job whose command starts its ranks by itself, as `torchrun` and plain `python` do."""

import contextlib
import math
from pathlib import Path

from hyperpod_graceful.rehearsal.agent_job import names_agent
from hyperpod_graceful.rehearsal.ending import JobState
from hyperpod_graceful.rehearsal.local_job import POLL_SECONDS, LocalJob
from hyperpod_graceful.rehearsal.node import Node
from hyperpod_graceful_patch import waiting


class CommandJob(LocalJob):
    def state(self) -> JobState:
        ended = [node for node in self.pods.nodes if node.exit_code is not None]
        if not ended:
            return "running"
        if not self.pods.plan.stock and any(node.attempt is None for node in ended):
            return None
        return "completed" if all(map(_completed, ended)) else "faulted"

    def begin(self) -> None:
        def begun() -> bool:
            return self.state() != "running" or has_ranks(self.pods.nodes[-1], self.pods.plan.stock)

        waiting.until(begun, math.inf, POLL_SECONDS)


def has_ranks(node: Node, stock: bool) -> bool:
    """A stock job reports nothing, so it has begun once it has loaded torch and is no agent."""
    if not stock:
        return bool(node.report.attempts)
    processes = node.processes()
    if any(names_agent(process.arguments()) for process in processes):
        return False
    return any(_has_loaded_torch(process.pid) for process in processes)


def _has_loaded_torch(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _completed(node: Node) -> bool:
    """Behind `| tee` the exit code is 0 whatever became of the ranks, so the record decides."""
    record = node.record
    return record.outcome == "completed" if record else node.exit_code == 0
