import time
from dataclasses import replace

import pytest

from hyperpod_graceful.cluster import background
from hyperpod_graceful.model.endings import Ending
from tests.support import operator_harness
from tests.support.operator_harness import JOB, http_answer


def after(*arguments, **answers):
    return operator_harness.after(*arguments, **answers).heard


def evict(harness):
    harness.change("a", terminating_since=time.time())


def test_the_operator_speaks_version_one_to_every_pod_of_the_job():
    heard = after(evict)
    assert sorted(pod for pod, _, _ in heard.notices) == ["a", "b", "spare"]
    notice = heard.notices[0][1]
    assert notice == {
        "v": 1,
        "attempt": "0/2",
        "why": "the termination of pod a",
        "at": notice["at"],
        "age": notice["age"],
    }
    assert 0 <= notice["age"] <= time.time() - notice["at"]


@pytest.mark.parametrize(("names", "told"), [("ab", 2), ("abcd", 0)])
def test_with_no_agent_only_an_attempt_of_all_the_pods_gets_a_notice(names, told):
    """Four pods in attempts of two are separate trainings."""
    assert len(after(evict, names, job=replace(JOB, kind="Job")).notices) == told


@pytest.mark.parametrize(
    ("attempt", "names", "told"), [("0/2", "ab", ["b"]), ("0/1", "ab", []), ("0/2", "abc", [])]
)
def test_a_pod_that_has_ended_still_counts_towards_its_attempt(attempt, names, told):
    def end(harness):
        ending = Ending("id", "a", time.time(), "interrupted", 143, seconds=2, training=attempt)
        harness.change("a", running=False, ended=True, endings=(ending,))

    assert [pod for pod, _, _ in after(end, names, job=replace(JOB, kind="Job")).notices] == told


def test_requests_grow_with_the_pods_when_a_whole_job_is_deleted():
    names = [f"p{number}" for number in range(200)]
    heard = after(
        lambda harness: [harness.change(name, terminating_since=time.time()) for name in names * 2], names
    )
    assert (len(heard.questions), len(heard.notices)) == (200, 200)


def test_a_spare_or_a_deletion_from_long_ago_notifies_nobody():
    assert after(lambda harness: harness.change("spare", terminating_since=time.time())).notices == []
    assert after(lambda harness: harness.change("found", terminating_since=time.time() - 120)).notices == []


def test_the_outcome_record_is_a_notice_when_no_deletion_was_seen():
    ending = Ending("id", "a", time.time(), "interrupted", 143, seconds=2, training="0/2")
    heard = after(lambda harness: harness.change("a", running=False, endings=(ending,)))
    assert sorted(pod for pod, _, _ in heard.notices) == ["b", "spare"]


def test_a_suspension_is_a_notice_once():
    suspended = replace(JOB, suspended=True)
    heard = after(
        lambda harness: [harness.controller.job_changed(suspended, deleted=False) for _ in range(2)]
    )
    assert [notice["attempt"] for _, notice, _ in heard.notices] == ["*"] * 3


def test_the_pods_of_a_new_job_of_the_same_name_are_not_peers():
    def change(harness):
        harness.controller.job_changed(replace(JOB, uid="new"), deleted=False)
        harness.change("b", uid="new-b", address=replace(harness.pods["b"].address, token="new-b"))
        harness.change("a", terminating_since=time.time())

    assert sorted(pod for pod, _, _ in after(change).notices) == ["a", "b", "spare"]


def test_a_notice_that_fails_is_sent_again_to_that_pod_only():
    heard = after(evict, b=[http_answer({}, 503)] * 2)
    assert sorted(pod for pod, _, _ in heard.notices) == ["a", "b", "b", "b", "spare"]


@pytest.mark.parametrize(
    "answer",
    [
        http_answer({}, 307, "Location: /v1/state"),
        http_answer({"v": 1, "agent": "patched", "training": "0/2", "padding": "x" * 5000}),
        b'HTTP/1.1 200 OK\r\n\r\n{"v": 1, "agent": "patched", "training": "0/2"}',
        http_answer(["0/2"]),
    ],
    ids=["redirect", "too long", "no stated length", "not an object"],
)
def test_an_answer_that_no_sidecar_would_give_is_not_used(answer):
    heard = after(evict, a=[answer] * 2)
    assert (heard.questions, heard.notices) == (["a", "a"], [])


def test_a_pod_with_no_peers_is_not_asked():
    assert after(evict, ["a"]).questions == []


def test_a_notice_that_reached_no_agent_is_sent_again_even_to_a_terminating_pod():
    refusal = http_answer({"v": 1, "delivered": False})
    state = http_answer({"v": 1, "agent": "patched", "training": "0/2"})
    heard = after(evict, a=[state, refusal], spare=[refusal] * 3)
    assert sorted(pod for pod, _, _ in heard.notices) == ["a", "a", "b"] + ["spare"] * 4


@pytest.mark.parametrize("lead", [-600, 600])
def test_a_deletion_that_we_see_happen_is_a_notice_whatever_the_api_servers_clock(lead):
    heard = after(lambda harness: harness.change("a", terminating_since=time.time() + lead))
    assert [abs(notice["at"] - received) < 30 for _, notice, received in heard.notices] == [True] * 3


@pytest.mark.parametrize("first", ["job", "pods"])
def test_a_suspension_from_before_the_listing_reaches_the_pods_in_either_order(first):
    async def scenario(start, sidecars):
        harness = start([])
        harness.cache.jobs.clear()
        steps = [lambda: harness.change_job(suspended=True), lambda: [harness.change(name) for name in "ab"]]
        for step in steps if first == "job" else reversed(steps):
            step()
            await background.settle(60)
        return sorted((pod, notice["attempt"]) for pod, notice, _ in sidecars.notices)

    assert operator_harness.play(scenario) == [("a", "*"), ("b", "*")]


def test_the_pods_of_a_resumed_job_are_not_told_of_an_earlier_attempt_with_their_key():
    def change(harness):
        harness.change("new", created=time.time() + 1)
        evict(harness)

    assert sorted(pod for pod, _, _ in after(change).notices) == ["a", "b", "spare"]
