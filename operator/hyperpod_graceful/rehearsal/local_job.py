"""A job whose pods run on this machine. Each kind of local job plays the controller that it would have."""

import abc
import math
import time
from collections.abc import Callable

from hyperpod_graceful.rehearsal.node import Node, terminate
from hyperpod_graceful.rehearsal.pods import Pods
from hyperpod_graceful.rehearsal.termination import JobState, Termination
from hyperpod_graceful_patch import waiting
from hyperpod_graceful_patch.protocol import records

Narrate = Callable[[str], None]

POLL_SECONDS = 0.1


class LocalJob(abc.ABC):
    def __init__(self, pods: Pods, say: Narrate) -> None:
        self.pods, self.say = pods, say

    @abc.abstractmethod
    def state(self) -> JobState: ...

    @abc.abstractmethod
    def begin(self) -> None:
        """Has the pods start their ranks, if they wait to be told."""

    @property
    def protection(self) -> records.Protection | None:
        """None until the ranks have entered a loop, or have run for long without one."""
        return self.pods.nodes[0].report.protection

    def wait(self, condition: Callable[[], object] = bool, seconds: float = math.inf) -> None:
        """Returns when the condition holds, the time is up or the job has ended."""
        waiting.until(
            lambda: condition() or self.state() != "running", time.monotonic() + seconds, POLL_SECONDS
        )

    def evict(self) -> Termination:
        """Terminates the last pod, and leaves the others alone."""
        return self._terminate(self.pods.nodes[-1:])

    def replace(self) -> None:
        """Starts a pod in the place of the evicted one."""
        self.pods.replace_last()
        self.begin()

    def terminate(self) -> Termination:
        """Terminates every pod. Returns how the first to go wrong ended, or else how the first pod did."""
        return self._terminate(self.pods.nodes)

    def kill(self) -> None:
        for node in self.pods.nodes:
            node.kill()

    def _terminate(self, nodes: list[Node]) -> Termination:
        state = self.state()
        if any(node.exit_code is None for node in nodes):
            which = "" if nodes == self.pods.nodes else f" to node {len(self.pods.nodes) - 1}"
            self.say(f"the job is {state or 'over'}; sending SIGTERM{which}")
        seconds = terminate(nodes, self.pods.plan.grace)
        terminations = [
            Termination(state, node.exit_code or 0, seconds, node.record, node.attempt) for node in nodes
        ]
        return next((termination for termination in terminations if termination.went_wrong), terminations[0])
