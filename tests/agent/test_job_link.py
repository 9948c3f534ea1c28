"""Several agents on loopback addresses of their own, with no operator and no sidecar."""

import json
import signal
import socket

import psutil
import pytest

from hyperpod_graceful.rehearsal.agent_api import free_port
from hyperpod_graceful_patch.protocol.peer_link import PeerState
from tests.support.agent import PROGRAMS, WORKER, start_together
from tests.support.job_link import join

pytestmark = pytest.mark.matrix

SAVING = (WORKER, "--save=0.3")
SECRET = {"HYPERPOD_GRACEFUL_LINK_SECRET": "ours"}
GANG = {"HYPERPOD_GRACEFUL_GANG": "true"}


@pytest.fixture
def pods(agent, folder):
    def launch(*words, count=2, env=GANG, stock=(), hub="127.0.0.2"):
        port = free_port()
        names = [f"pod-{number}" for number in range(count)]
        return [
            agent(
                *words,
                ranks=1,
                host=f"127.0.0.{number + 2}" if number else hub,
                port=port,
                stock=number in stock,
                env={
                    **SECRET,
                    **env,
                    "HYPERPOD_GRACEFUL_POD": name,
                    "HYPERPOD_GRACEFUL_RECORD": str(folder / name),
                },
            )
            for number, name in enumerate(names)
        ]

    return launch


def train(pods, **fields):
    before = [pod.log.count(": training") for pod in pods]
    for pod, count in zip(start_together(pods, **fields), before, strict=True):
        pod.prints(": training", count + 1)
    pods[0].is_linked_to(len(pods) - 1)
    return pods


def saves(pods):
    return [pod.log.count("saved after 1 signal") for pod in pods]


def test_a_gang_drains_together_whichever_pod_goes_and_in_later_attempts_of_other_sizes(pods):
    hub, second, third = train(pods(*SAVING, count=3))
    third.terminate().ends("interrupted", 143)
    for pod in (hub, second):
        pod.prints("saved after 1 signal").prints("the termination of pod pod-2: sent SIGTERM")
        assert pod.api.state() == "running"
        pod.stop().reaches("ready")

    # The second attempt has another hub, and it is the hub that goes.
    train([second, hub], faultCount=1)
    second.terminate().ends("interrupted", 143)
    hub.prints("saved after 1 signal", 2).stop().reaches("ready").terminate().ends("interrupted", 143)
    assert saves([hub, second, third]) == [2, 2, 1]


def test_a_plain_stop_drains_a_healthy_gang_and_not_one_with_a_dead_rank(pods):
    both = train(pods(*SAVING))
    for pod in reversed(both):
        pod.stop()
    for pod in both:
        pod.reaches("ready")
    assert saves(both) == [1, 1]

    hub, peer = train(both, faultCount=1)
    peer.kill_worker().reaches("faulted")
    hub.stop().reaches("ready")
    peer.stop().reaches("ready")
    assert saves(both) == [1, 1]

    # A peer that does not answer holds up neither the /stop nor the API.
    train(both, faultCount=2)
    peer.terminate(signal.SIGSTOP)
    hub.stop().reaches("ready")
    peer.terminate(signal.SIGCONT)
    assert saves(both) == [1, 1]
    assert hub.terminate().ends("interrupted", 143) == "cut short by /stop"


def test_a_start_with_the_same_fault_count_inherits_nothing_although_the_hub_gets_it_last(pods):
    master_port = str(free_port())
    hub, peer = both = train(pods(*SAVING, "--finish-on=go"), master_port=master_port)
    for pod in both:
        pod.stop()
    hub.reaches("ready")
    place = {"nnodes": 2, "master_addr": hub.api.host, "master_port": master_port}
    peer.trains(rank=1, **place)
    hub.trains(rank=0, **place).is_linked_to(1).touch("go")
    for pod in both:
        pod.reaches("completed").terminate().ends("completed", 0)


@pytest.mark.long
def test_a_rank_that_only_lost_the_evicted_pod_is_interrupted_and_its_agent_keeps_running(pods):
    peer, evicted = train(pods(PROGRAMS / "collective.py", env={}))
    evicted.terminate().ends("interrupted", 143)
    peer.wait(lambda: not peer.has_workers(), "its rank's exit")
    assert peer.api.state() == "running"
    assert peer.stop().reaches("ready").terminate().exit_code() == 143
    assert "cut short by the termination of pod pod-1: rank 0 lost a peer in a collective" in peer.log
    assert "FAULTED" not in peer.log


@pytest.mark.long
def test_the_first_failure_is_the_rank_that_raised_first_although_it_exits_last(pods, folder):
    both = train(pods(PROGRAMS / "collective.py", env={}))
    both[0].touch("go").reaches("faulted")
    for pod in both:
        pod.stop().reaches("ready")
    for pod in both:
        assert pod.terminate().exit_code() == 1
    records = [json.loads((folder / name).read_text()) for name in ("pod-0", "pod-1")]
    assert records[1]["detail"] == "rank 1 raised OSError: shard 17 is truncated"
    assert records[0]["detail"].startswith(
        "rank 1 on pod-1 failed first: OSError: shard 17 is truncated; then"
    )
    for record in records:
        failure = record["report"]["failure"]
        assert (failure["rank"], failure["pod"], failure["effect"]) == (1, "pod-1", False)
        assert failure["lines"][-1] == "OSError: shard 17 is truncated"


@pytest.mark.long
@pytest.mark.unpatched
def test_a_hub_without_the_patch_costs_one_line_and_the_peer_still_drains(pods):
    _, peer = start_together(pods(*SAVING, stock=[0]))
    peer.prints("no job link to node rank 0").prints(": training").terminate().ends("interrupted", 143)
    assert saves([peer]) == [1]
    assert peer.log.count("no job link") == 1


def test_a_stranger_changes_nothing_and_a_cut_link_comes_back(pods):
    hub, peer = train(pods(*SAVING))
    address = (hub.api.host, hub.link_port)
    for secret in ("", "theirs"):
        with socket.create_connection(address, 30) as stranger:
            assert join(stranger, secret, PeerState("0/2", 1, notice="a stranger")) is None
    assert "a stranger" not in hub.log + peer.log

    # A newer connection from the same node replaces the real one, which has to connect again.
    with socket.create_connection(address, 30) as newer:
        assert join(newer, "ours", PeerState("0/2", 1)).notice is None
        while newer.recv(4096):
            pass
    hub.terminate().ends("interrupted", 143)
    peer.prints("saved after 1 signal")


def test_with_no_secret_and_no_run_id_there_is_no_link_and_each_pod_says_so(pods):
    both = start_together(pods(*SAVING, env={**GANG, **dict.fromkeys(SECRET, "")}))
    for pod in both:
        pod.prints("no job link, since there is neither a run id nor").prints(": training")
    both[1].terminate().ends("interrupted", 143)
    assert (saves(both), psutil.Process(both[0].process.pid).net_connections("tcp")) == ([0, 1], [])


@pytest.mark.long
@pytest.mark.since_1_1
def test_a_peer_says_faulted_only_when_no_stop_has_come_for_thirty_seconds(pods):
    hub, peer = train(pods(*SAVING))
    peer.terminate().ends("interrupted", 143)
    assert hub.prints("saved after 1 signal").api.state() == "running"
    assert b"PeerTerminated" in hub.reaches("faulted").api.call("GET", "/status")[1]


@pytest.mark.long
@pytest.mark.parametrize("hub", ["::1", "localhost"])
def test_the_hub_may_have_an_ipv6_address_or_a_name(pods, hub):
    first, second = train(pods(*SAVING, hub=hub))
    second.terminate().ends("interrupted", 143)
    first.prints("saved after 1 signal")


@pytest.mark.long
def test_pods_that_all_go_at_once_all_save(pods):
    everyone = train(pods(*SAVING, count=4))
    for pod in everyone:
        pod.terminate()
    for pod in everyone:
        pod.ends("interrupted", 143)
    assert saves(everyone) == [1] * 4
