"""A local job whose command starts its ranks by itself, as `torchrun` and plain `python` do."""

from pathlib import Path

from hyperpod_graceful.rehearsal.agent_job import names_agent
from hyperpod_graceful.rehearsal.local_job import LocalJob
from hyperpod_graceful.rehearsal.node import Node
from hyperpod_graceful.rehearsal.termination import JobState
from hyperpod_graceful_patch.log import suppress


class CommandJob(LocalJob):
    def state(self) -> JobState:
        ended = [node for node in self.pods.nodes if node.exit_code is not None]
        if not ended:
            return "running"
        if not self.pods.plan.stock and any(node.attempt is None for node in ended):
            return None
        return "completed" if all(map(_completed, ended)) else "faulted"

    def begin(self) -> None:
        """The command starts its ranks by itself."""


def has_ranks(node: Node, stock: bool) -> bool:
    """A stock job reports nothing, so there a rank is known by its variables."""
    if not stock:
        return bool(node.report.attempts)
    return any(process.has_variable("LOCAL_RANK") for process in node.processes())


def runs_torch_without_agent(node: Node) -> bool:
    processes = node.processes()
    if any(names_agent(process.arguments()) for process in processes):
        return False
    return any(_has_loaded_torch(process.pid) for process in processes)


def _has_loaded_torch(pid: int) -> bool:
    with suppress(OSError):
        return b"libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
    return False


def _completed(node: Node) -> bool:
    """Behind `| tee` the exit code is 0 whatever became of the ranks, so the record decides."""
    record = node.record
    return record.outcome == "completed" if record else node.exit_code == 0
