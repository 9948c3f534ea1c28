import random
from dataclasses import replace

import pytest

from hyperpod_graceful_patch.core import losses
from hyperpod_graceful_patch.core.hub import Hub
from hyperpod_graceful_patch.protocol.peer_link import NodeOffer, PeerState
from hyperpod_graceful_patch.protocol.rank_link import Exchanged, Loss
from hyperpod_graceful_patch.protocol.records import Failure


def peer(node, **fields):
    return PeerState("0/3", node, **fields)


def linked(nodes=3):
    hub = Hub(nodes)
    for node in range(nodes):
        hub.update(peer(node), 0)
    return hub


def answers(hub):
    return {answer.name: answer.values for answer in hub.state.exchanged}


@pytest.mark.parametrize(
    ("last", "notice"),
    [
        ({"present": True}, "/stop"),
        ({"present": True, "alive": False}, None),
        ({"present": True, "fault": "a log rule"}, None),
        ({}, None),
    ],
)
def test_a_stop_is_a_drain_only_if_everyone_answers_and_is_well(last, notice):
    hub = linked()
    hub.update(peer(1, stop_seen=True, present=True), 50)
    hub.update(peer(0, present=True), 50)
    hub.update(peer(2, **last), 50.5)
    hub.tick(50.9)
    assert (hub.state.notice, hub.state.roll_call == "open") == (notice, not last or bool(notice))
    hub.tick(51)
    hub.update(peer(2, present=True), 51.1)  # an answer that comes too late changes nothing
    assert hub.state.notice == notice


def test_an_exchange_ends_with_the_last_rank_in_any_order_and_with_any_repeats():
    for seed in range(300):
        chance, hub = random.Random(seed), linked()
        ranks = [(node, str(chance.randrange(3))) for node in range(3) for _ in range(2)]
        chance.shuffle(ranks)
        offered = {node: [] for node in range(3)}
        for node, value in ranks:
            assert answers(hub) == {}, seed
            offered[node].append(value)
            state = peer(node, offers=(NodeOffer("x", tuple(set(offered[node])), len(offered[node]), 6),))
            hub.update(state, 1)
            if chance.random() < 0.5:
                hub.disconnected(node, 1)
                hub.tick(2)
                hub.update(state, 2)
        assert answers(hub) == {"x": tuple(sorted({value for _, value in ranks}))}, seed


OFFER = (NodeOffer("x", ("a",), 1, 3),)


@pytest.mark.parametrize(
    ("notice", "patience", "broken"), [(None, 10, None), ("a pod", 2, "node rank 2 is lost")]
)
def test_a_node_that_stays_away_fails_an_exchange_and_in_a_drain_breaks_the_attempt(notice, patience, broken):
    hub = linked()
    hub.update(peer(1, offers=OFFER, notice=notice), 100)
    hub.disconnected(2, 100)
    hub.tick(100 + patience - 0.1)
    assert answers(hub) == {}
    hub.tick(100 + patience)
    assert (answers(hub), hub.state.broken) == ({"x": None}, broken)


def test_a_node_that_leaves_after_its_workers_have_exited_is_not_lost():
    hub = linked()
    hub.update(peer(2, notice="its end", alive=False), 100)
    hub.disconnected(2, 100)
    hub.tick(200)
    assert hub.state.broken is None


@pytest.mark.parametrize("field", ["fault", "cannot_save_reason"])
def test_nothing_is_agreed_once_a_rank_is_lost_and_a_late_node_hears_so(field):
    hub = linked()
    hub.update(peer(0, offers=OFFER), 1)
    hub.update(peer(1, **{field: "why"}), 1)
    assert (answers(hub), hub.state.broken) == ({"x": None}, "why")
    hub.update(peer(0, offers=tuple(NodeOffer(str(name), (), 1, 3) for name in range(20))), 2)
    assert "x" not in answers(hub)
    hub.update(peer(2, offers=OFFER), 3)
    assert Exchanged("x", None) in hub.state.exchanged


def test_the_first_failure_is_decided_by_its_age_and_not_by_any_nodes_clock():
    def failure(rank, elapsed, **fields):
        return Failure("exception", "", "", "pod", at=1000.0 - rank, elapsed=elapsed, rank=rank, **fields)

    hub = linked()
    # Node 1 got its /start five seconds late, so its own count of seconds is the smaller.
    hub.update(peer(0, clock=90, failure=failure(0, 90, is_secondary=True)), 90)
    hub.update(peer(1, clock=96, failure=failure(1, 96)), 101)
    assert hub.state.failure.rank == 1
    hub.update(peer(2, clock=104, failure=failure(2, 100)), 104)
    assert hub.state.failure == replace(failure(2, 100), elapsed=100)


def test_a_pod_is_a_suspect_only_while_it_trains_and_its_link_is_gone_or_silent():
    hub = linked()
    hub.update(peer(1, name="b", followed=(2, 3)), 0)
    hub.disconnected(2, 1)
    assert hub.suspect([]) is None
    assert hub.suspect([1]) == Loss("b", 1, (2, 3), losses.SILENT, is_whole_node=True)
    hub.disconnected(1, 1)
    assert hub.suspect([]) == Loss("b", 1, (2, 3), losses.VANISHED, is_whole_node=True)


def test_the_first_loss_stands_and_nobody_waits_for_the_ranks_of_a_lost_node():
    hub, first = linked(), Loss("b", 1, (1,), losses.SILENT, is_whole_node=True)
    hub.update(peer(1, followed=(1,)), 0)
    hub.update(peer(0, followed=(0,), loss=first), 1)
    hub.update(peer(2, loss=Loss("c", 2, (2,), losses.DIED)), 2)
    assert (hub.state.loss, hub.state.has_survivors) == (first, True)
    hub.update(peer(0, loss=first), 3)
    assert not hub.state.has_survivors
