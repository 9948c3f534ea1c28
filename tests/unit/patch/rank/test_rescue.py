"""Which step the survivors of a lost rank save, and from whose notes."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from hyperpod_graceful_patch.rank.rescue import calls, neighbours, notes
from hyperpod_graceful_patch.rank.rescue.notes import History, InDoubt, Point
from hyperpod_graceful_patch.rank.rescue.planning import Report, plan
from tools.waiting import until

DRAWS, COUNT = (notes.GENERATOR, "torch", None), (notes.ATTRIBUTE, ("script", "callback", "count"), None)
VOLATILE, SHARED = (notes.VOLATILE, None, None), (notes.SHARED, None, None)


def history(rank, last, after=lambda update: {}):
    """Each rank draws its own numbers in the forward, and all count alike after the update."""
    found = History()
    found.add(Point(0, 1), {COUNT: 0})
    for point in (Point(update, mark) for update in range(1, last.update + 1) for mark in (0, 1)):
        if point <= last:
            ended = {COUNT: point.update, **after(point.update)}
            found.add(point, ended if point.mark else {DRAWS: f"{rank} at {point.update}"})
    return found


def report(histories, *marks):
    return Report(histories, {each: each.update for each in marks}, "" if marks else "it was updating")


END, BEFORE = Point(30, 1), Point(30, 0)


def test_a_history_is_bounded_and_still_gives_whole_notes():
    found = history(0, END, lambda update: {SHARED: "early"} if update == 1 else {})
    assert found.at(END) == {DRAWS: "0 at 30", COUNT: 30, SHARED: "early"}
    assert found.at(Point(29, 1)) == {DRAWS: "0 at 29", COUNT: 29, SHARED: "early"}
    assert found.at(Point(2, 1)) is None


def test_the_lost_ranks_own_note_comes_from_its_neighbour():
    made = plan({1: report({0: history(0, Point(31, 0)), 1: history(1, Point(31, 0))}, END)}, [0, 0])
    assert (made.point, made.team, made.worked_out) == (END, [1], [])
    assert made.notes == [{DRAWS: "0 at 30", COUNT: 30}, {DRAWS: "1 at 30", COUNT: 30}]


def test_a_rank_that_died_in_its_update_keeps_its_own_state_and_gets_what_all_change_alike():
    made = plan({1: report({0: history(0, BEFORE), 1: history(1, END)}, END)}, [0, 0])
    assert (made.worked_out, made.notes[0]) == ([0], {DRAWS: "0 at 30", COUNT: 30})


@pytest.mark.parametrize(
    ("lost", "surviving", "why"),
    [
        ({}, {DRAWS: "more"}, "the torch generator changes after an update, on each rank in its own way"),
        ({VOLATILE: {DRAWS[:2]}}, {}, "the torch generator changes after an update on that rank alone"),
        ({(notes.DOUBT, None, None): "a weight moves"}, {}, "a weight moves"),
        ({SHARED: {"queue": "a"}}, {}, "queue differs between the ranks"),
    ],
)
def test_in_doubt_nothing_is_saved(lost, surviving, why):
    histories = {0: history(0, BEFORE, lambda _: lost), 1: history(1, END, lambda _: surviving)}
    with pytest.raises(InDoubt, match=why):
        plan({1: report(histories, END)}, [0, 0])


def test_survivors_that_change_in_different_ways_say_nothing_of_the_lost_rank():
    first = {0: history(0, BEFORE), 1: history(1, END, lambda update: {COUNT: -1} if update == 30 else {})}
    with pytest.raises(InDoubt, match=r"callback\.count changes after an update, on some ranks only"):
        plan({1: report(first, END), 2: report({2: history(2, END)}, END)}, [0, 0, 0])


def test_a_rank_that_is_lost_with_its_neighbour_leaves_nothing_to_save():
    with pytest.raises(InDoubt, match="no survivor has rank 0's generators"):
        plan({2: report({1: history(1, END), 2: history(2, END)}, END)}, [0, 0, 0])


def test_each_shard_needs_a_survivor_at_the_same_mark():
    histories, shards = {rank: history(rank, END) for rank in range(4)}, [0, 1, 0, 1]
    earlier = Point(29, 1)
    made = plan({1: report(histories, END), 2: report({}, earlier), 3: report({}, earlier)}, shards)
    assert (made.point, made.team) == (earlier, [2, 3])
    with pytest.raises(InDoubt, match="no survivor holds shard 0"):
        plan({1: report(histories, END), 2: report({}), 3: report({}, END)}, shards)
    with pytest.raises(InDoubt, match="it was updating"):
        plan({2: report({})}, shards)


@pytest.mark.parametrize(
    ("machines", "pods", "expected"),
    [
        ("aabbcc", "ppqqrr", [2, 3, 4, 5, 0, 1]),
        ("aaaabb", "ppqqrr", [4, 5, 4, 5, 0, 1]),
        ("aaaa", "ppqq", [2, 3, 0, 1]),
        ("aaa", "ppp", [1, 2, 0]),
    ],
)
def test_notes_are_kept_as_far_from_their_rank_as_can_be(machines, pods, expected):
    roster = [calls.Entry("", 0, machine, pod, 0, b"") for machine, pod in zip(machines, pods, strict=True)]
    assert [calls.neighbour(roster, rank) for rank in range(len(roster))] == expected


@pytest.fixture
def switchboard(monkeypatch):
    """Of a world of one rank, which calls itself."""
    distributed = SimpleNamespace(
        get_world_size=lambda: 1, all_gather_object=lambda found, mine: found.__setitem__(0, mine)
    )
    monkeypatch.setattr(calls, "torch", lambda: SimpleNamespace(distributed=distributed))
    with contextlib.ExitStack() as stack:

        def make(serve):
            stack.callback((board := calls.Switchboard(True, serve)).close)
            board.join(0, 0)
            return board

        yield make


def test_a_rank_serves_only_callers_with_the_jobs_key(switchboard):
    board = switchboard(lambda channel: channel.send(("heard", channel.receive(5))))
    with socket.create_connection(("127.0.0.1", board.roster[0].port), 5) as stranger:
        stranger.sendall(b"x" * 16)
        assert stranger.recv(1) == b""
    with (channel := board.call(0, 5)).socket:
        channel.send("notes")
        assert channel.receive(5) == ("heard", "notes")


def test_every_note_that_has_arrived_counts_however_seldom_they_are_read(switchboard, monkeypatch):
    sender, keeper, large = neighbours.Histories(0), neighbours.Histories(1), b"x" * 2**25
    board = switchboard(lambda channel: keeper.keep_for(channel.receive(5)[1], channel))
    assert sender.call_neighbour(board) is None
    sender.add(Point(1, 0), {COUNT: large})  # That is more than the sockets hold.
    until(lambda: keeper.copy()[0].at(Point(1, 0)), "the large note")
    asleep = threading.Event()
    monkeypatch.setattr(neighbours, "time", SimpleNamespace(sleep=lambda _: asleep.set() or time.sleep(60)))
    assert asleep.wait(30)
    sender.add(Point(1, 1), {DRAWS: "last"})
    assert keeper.copy()[0].at(Point(1, 1)) == {COUNT: large, DRAWS: "last"}
    sender.hang_up()
