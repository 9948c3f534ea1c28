import asyncio
import time
from dataclasses import replace

from hyperpod_graceful.cluster import background
from hyperpod_graceful.model.endings import Ending
from tests.support.operator_harness import JOB, OperatorHarness, SimulatedSidecars


class AcceptsEvents:
    def send(self, *_):
        return {}


def after(change, names=("a", "b", "spare")):
    async def play():
        sidecars = SimulatedSidecars()
        harness = OperatorHarness(await sidecars.listen(), names, AcceptsEvents())
        change(harness)
        await background.settle(60)
        await harness.sidecars.close()
        sidecars.server.close()
        return sidecars

    return asyncio.run(play())


def test_the_operator_speaks_version_one_to_every_pod_of_the_job():
    heard = after(lambda harness: harness.change("a", terminating_since=time.time()))
    assert sorted(pod for pod, _, _ in heard.notices) == ["a", "b", "spare"]
    notice = heard.notices[0][1]
    assert notice == {"v": 1, "attempt": "0/2", "why": "the termination of pod a", "at": notice["at"]}


def test_requests_grow_with_the_pods_when_a_whole_job_is_deleted():
    names = [f"p{number}" for number in range(200)]
    heard = after(
        lambda harness: [harness.change(name, terminating_since=time.time()) for name in names * 2], names
    )
    assert (len(heard.questions), len(heard.notices)) == (200, 200)


def test_a_spare_or_a_deletion_from_long_ago_notifies_nobody():
    assert after(lambda harness: harness.change("spare", terminating_since=time.time())).notices == []
    assert after(lambda harness: harness.change("a", terminating_since=time.time() - 120)).notices == []


def test_the_outcome_record_is_a_notice_when_no_deletion_was_seen():
    ending = Ending("id", "a", time.time(), "interrupted", 143, seconds=2, training="0/2")
    heard = after(lambda harness: harness.change("a", running=False, endings=(ending,)))
    assert sorted(pod for pod, _, _ in heard.notices) == ["b", "spare"]


def test_a_suspension_is_a_notice_once():
    suspended = replace(JOB, suspended=True)
    heard = after(lambda harness: [harness.reactions.job_changed(suspended, deleted=False) for _ in range(2)])
    assert [notice["attempt"] for _, notice, _ in heard.notices] == ["*"] * 3


def test_the_pods_of_a_new_job_of_the_same_name_are_not_peers():
    def change(harness):
        harness.reactions.job_changed(replace(JOB, uid="new"), deleted=False)
        harness.change("b", uid="new-b", address=replace(harness.pods["b"].address, token="new-b"))
        harness.change("a", terminating_since=time.time())

    assert sorted(pod for pod, _, _ in after(change).notices) == ["a", "b", "spare"]
