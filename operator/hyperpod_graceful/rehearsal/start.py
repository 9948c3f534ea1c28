"""Starts a local job, and finds out which kind it is."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

from hyperpod_graceful.command_line.launch import find_launch
from hyperpod_graceful.command_line.programs import AGENT
from hyperpod_graceful.command_line.variables import container_variables
from hyperpod_graceful.rehearsal.agent_job import AgentJob, agent_apis, agent_state, check_addresses
from hyperpod_graceful.rehearsal.command_job import CommandJob, has_ranks, runs_torch_without_agent
from hyperpod_graceful.rehearsal.local_job import POLL_SECONDS, LocalJob, Narrate
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful.rehearsal.pods import Pods
from hyperpod_graceful_patch import waiting
from hyperpod_graceful_patch.log import debug

# A plain script may never show a rank. A program that imports the agent listens within this time.
_SILENT_SECONDS = 15.0


@contextlib.contextmanager
def started(plan: Plan, say: Narrate) -> Iterator[LocalJob]:
    """Gives the job once its ranks have been started, or it has ended. Nothing of it outlives the block."""
    with contextlib.closing(Pods(plan)) as pods:
        shown = _shows_agent(plan.command)
        if shown:
            check_addresses(agent_apis(pods))
        pods.start()
        job = AgentJob(pods, say) if shown or _starts_agent(pods) else CommandJob(pods, say)
        debug("the command runs as a %s", type(job).__name__)
        job.begin()
        yield job


def _shows_agent(command: list[str]) -> bool:
    container = {"command": command}
    launch = find_launch(container, (), container_variables(container))
    return os.path.basename(command[0]) == AGENT or bool(launch and launch.launcher == AGENT)


def _starts_agent(pods: Pods) -> bool:
    """A script can start an agent that its command line does not show, so this waits for what comes first."""
    node, apis = pods.nodes[0], agent_apis(pods)

    def known() -> bool:
        exited = any(each.exit_code is not None for each in pods.nodes)
        return exited or has_ranks(node, pods.plan.stock) or bool(agent_state(node, apis[0]))

    waiting.until(lambda: known() or runs_torch_without_agent(node), math.inf, POLL_SECONDS)
    waiting.until(known, time.monotonic() + _SILENT_SECONDS, POLL_SECONDS)
    # A script may have gone on to start an agent in the meantime.
    waiting.until(lambda: known() or runs_torch_without_agent(node), math.inf, POLL_SECONDS)
    return len(set(apis)) == len(apis) and bool(agent_state(node, apis[0]))
