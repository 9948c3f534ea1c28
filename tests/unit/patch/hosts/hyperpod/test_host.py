"""What the agent is told of workers that have exited."""

import pytest

from hyperpod_graceful_patch.config import PatchConfig
from hyperpod_graceful_patch.core.attempt import TRAIN, Event, Start
from hyperpod_graceful_patch.core.worker import Worker
from hyperpod_graceful_patch.hosts.hyperpod.host import HyperPodHost


@pytest.fixture
def host():
    host = HyperPodHost(PatchConfig.read({}))
    history = at(100, host)
    history.started(Start(0, 2, 1), now=5000)
    history.spawned(TRAIN, True, [Worker(0, 0)])
    return host


def at(now, host):
    host.supervisor.history.clock = lambda: now
    return host.supervisor.history


def exits(now, host, code):
    history = at(now, host)
    history.exited(history.current.workers[0], code)


def test_a_healthy_peer_says_running_for_thirty_seconds_after_its_drain(host):
    at(110, host).notified("a peer")
    assert not host.withholds_result()
    exits(111, host, 0)
    at(120, host).record(Event.DRAIN_ENDED)
    assert [at(now, host) and host.withholds_result() for now in (149, 150)] == [True, False]


def test_a_failure_is_not_withheld(host):
    at(110, host).notified("a peer")
    exits(111, host, 3)
    assert not host.withholds_result()


@pytest.mark.parametrize("has_hook", [True, False])
def test_with_a_users_hook_success_waits_a_second_for_the_pod_to_be_marked(host, has_hook):
    host.supervisor.hook_expected = has_hook
    exits(110, host, 0)
    assert [at(now, host) and host.withholds_result() for now in (110.9, 111.1)] == [has_hook, False]
