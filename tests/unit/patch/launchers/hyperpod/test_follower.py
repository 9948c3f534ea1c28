"""What the agent is told of workers that have exited."""

from types import SimpleNamespace

import pytest

from hyperpod_graceful_patch.core.attempt import TRAIN, Event, Start
from hyperpod_graceful_patch.core.history import History
from hyperpod_graceful_patch.core.worker import Worker
from hyperpod_graceful_patch.launchers.hyperpod.follower import Agent


@pytest.fixture
def agent():
    agent = Agent(SimpleNamespace(history=History(), hook_expected=False), SimpleNamespace(pid=1))
    history = at(100, agent)
    history.started(Start(0, 2, 1), now=5000)
    history.spawned(TRAIN, True, [Worker(0, 0)])
    return agent


def at(now, agent):
    agent._supervisor.history.clock = lambda: now
    return agent._supervisor.history


def exits(now, agent, code):
    history = at(now, agent)
    history.exited(history.current.workers[0], code)


def test_a_healthy_peer_says_running_for_thirty_seconds_after_its_drain(agent):
    at(110, agent).notified("a peer")
    assert not agent.withholds_result()
    exits(111, agent, 0)
    at(120, agent).record(Event.DRAIN_ENDED)
    assert [at(now, agent) and agent.withholds_result() for now in (149, 150)] == [True, False]


def test_a_failure_is_not_withheld(agent):
    at(110, agent).notified("a peer")
    exits(111, agent, 3)
    assert not agent.withholds_result()


@pytest.mark.parametrize("has_hook", [True, False])
def test_with_a_users_hook_success_waits_a_second_for_the_pod_to_be_marked(agent, has_hook):
    agent._supervisor.hook_expected = has_hook
    exits(110, agent, 0)
    assert [at(now, agent) and agent.withholds_result() for now in (110.9, 111.1)] == [has_hook, False]
