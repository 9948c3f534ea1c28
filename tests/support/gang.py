"""Real agents that train one job together, each on a loopback address of its own."""

import contextlib
import json

from hyperpod_graceful.rehearsal.agent_api import free_port
from tests.support.agent import Agent, start_together
from tests.support.ranks import FRAMEWORKS, OFFLINE

SAVING = ("--checkpoint", "auto", "--run-id", "test")


@contextlib.contextmanager
def gang(folder, *words, pods=2, ranks=1, run=SAVING, stock=False, env=None):
    """Gives the agents, started. A word that is a dict becomes JSON."""
    words = [json.dumps(word) if isinstance(word, dict) else word for word in words]
    options = {
        "ranks": ranks,
        "run": run,
        "stock": stock,
        "env": {**OFFLINE, **(env or {})},
        "port": free_port(),
    }
    with contextlib.ExitStack() as stack:
        agents = [
            stack.enter_context(
                contextlib.closing(
                    Agent(folder, *words, host=f"127.0.0.{number + 2}", environment=FRAMEWORKS, **options)
                )
            )
            for number in range(pods)
        ]
        yield start_together(agents)


def preempt(agents, victim):
    agents[victim].terminate()
    return end_after(agents, victim)


def end_after(agents, victim):
    """Terminates the victim's peers, but only once their ranks have gone. Returns its closing detail."""
    detail = agents[victim].ends("interrupted", 143)
    for peer in agents[:victim] + agents[victim + 1 :]:
        peer.wait(lambda peer=peer: not peer.has_workers(), "the end of its ranks")
        peer.terminate().ends("interrupted", 143)
    return detail


def complete(agents):
    for agent in agents:
        agent.wait(lambda agent=agent: agent.api.state() in ("completed", "faulted"), "the end", 240)
    for agent in agents:
        agent.terminate().ends("completed", 0)
