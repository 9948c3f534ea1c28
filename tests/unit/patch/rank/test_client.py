"""One rank's side of the agreement, with the test as its supervisor and its peer."""

import pytest

from hyperpod_graceful_patch.core.agreement import Stage
from hyperpod_graceful_patch.protocol import rank_link
from hyperpod_graceful_patch.rank import client as rank_client
from hyperpod_graceful_patch.rank import timer

DRAIN, NOW = rank_link.SaveRequest("drain", stop=True), rank_link.SaveRequest("now", stop=False)


@pytest.fixture
def exits(monkeypatch):
    found = []
    monkeypatch.setattr(rank_client, "_exit_now", found.append)
    return found


def ask(wire, request, peer):
    wire.tell(request)
    offer = wire.offers.get_nowait()
    wire.tell(rank_link.Exchanged(offer.name, peer and (offer.value, peer)))


def test_a_request_is_due_one_point_after_the_rank_that_is_ahead(client, wire):
    client.enter("loop", 0, 2, Stage.TRAINING)
    ask(wire, NOW, "3 0 training")
    assert [client.at_safe_point() for _ in range(3)] == [[], [], [NOW]]
    client.take([NOW])
    assert (client.at_safe_point(), client.stopping) == ([], False)


def test_a_drain_before_any_update_ends_the_rank_at_once(client, wire, exits):
    client.enter("loop", 0, 2, Stage.WARMING_UP)
    ask(wire, DRAIN, "1 0 warming-up")
    assert (len(exits), [each.wants_signal for each in wire.sent(rank_link.Declined)]) == (1, [False])


@pytest.mark.parametrize("peer", [None, "1 0 outside"])
def test_a_drain_that_not_all_ranks_can_answer_asks_for_the_signal(client, wire, exits, peer):
    client.enter("loop", 0, 2, Stage.TRAINING)
    ask(wire, DRAIN, peer)
    assert (exits, [each.wants_signal for each in wire.sent(rank_link.Declined)]) == ([], [True])


@pytest.mark.parametrize(("ending", "count"), [(False, 1), (True, 0)])
def test_a_lost_peer_ends_a_draining_rank_unless_it_is_leaving_by_itself(client, wire, exits, ending, count):
    client.enter("loop", 0, 2, Stage.TRAINING)
    ask(wire, DRAIN, "1 0 training")
    client.take([DRAIN])
    client.ending = ending
    wire.tell(rank_link.Broken("pod b is gone"))
    assert (len(exits), client.exchange("x", "", None)) == (count, None)


def test_after_a_wait_in_vain_the_next_is_short_until_the_answer_comes(client, wire):
    client.enter("loop", 0, 2, Stage.TRAINING)
    assert (client.exchange("x", "", 0), client.patience()) == (None, 2)
    wire.tell(rank_link.Exchanged("x", ("",)))
    assert client.patience() == 20


def test_a_rank_that_gives_up_on_a_request_tells_those_that_would_wait_for_it(client, wire, monkeypatch):
    monkeypatch.setattr(rank_client, "PATIENCE", 0)
    client.enter("loop", 0, 2, Stage.TRAINING)
    wire.tell(NOW)
    assert client.at_safe_point() == []
    assert wire.sent(rank_link.Offer)[-1].name == "save/now"
    assert [each.id for each in wire.sent(rank_link.Declined)] == ["now"]


def test_rounds_that_a_rank_leaves_are_given_up(client, wire):
    client.enter("loop", 0, 2, Stage.TRAINING)
    with client.rounds("save", 3) as exchange:
        exchange("", 0)
    assert [each.value for each in wire.sent(rank_link.Offer)] == ["", *[rank_client.GAVE_UP] * 2]


@pytest.mark.parametrize(("setting", "save", "seconds"), [("600", 30, 600), ("1", 30, 30), ("auto", 0, 5)])
def test_the_timer_lets_training_advance_however_short_it_is_set(setting, save, seconds):
    assert timer.interval(setting, save) == seconds


@pytest.mark.parametrize("save", [0.2, 30, 900])
def test_auto_keeps_saving_under_two_percent(save):
    assert 0.015 < save / (save + timer.interval("auto", save)) < 0.02
