"""Two pods with a real job link between them."""

import time

import pytest

from hyperpod_graceful_patch.core.attempt import AttemptState
from hyperpod_graceful_patch.protocol.rank_link import Broken, Exchanged, Offer, Raised, Saved, SaveRequest
from hyperpod_graceful_patch.protocol.records import Checkpoint
from hyperpod_graceful_patch.protocol.sidecar_link import Notice, SaveNow
from tests.support.fake_pod import IGNORES, OBEYS, SAVES, soon


def linked(spoke):
    soon(lambda: spoke.supervisor.peers.job.hub_id)
    return spoke


@pytest.fixture
def job(pod):
    def start(script=SAVES, **settings):
        hub = pod("hub", **settings).begin(script, nodes=2)
        return hub, linked(pod("spoke", **settings).begin(script, hub=hub))

    return start


@pytest.mark.parametrize("victim", [0, 1])
def test_a_gang_drains_together_and_the_other_pod_stays(job, victim):
    pods = job(gang=True)
    going, staying = pods[victim], pods[1 - victim]
    assert going.terminate().ends()[0] == "interrupted"
    soon(lambda: "after_drain" in staying.calls)
    assert (staying.attempt.state, staying.supervisor.draining) == (AttemptState.DRAINED, False)
    assert staying.attempt.notice == f"the termination of pod {going.folder.name}"
    assert staying.terminate().ends() == ("interrupted", 143, "1 of 1 workers exited after SIGTERM")


def test_without_gang_the_other_pod_trains_on_but_cannot_complete(job):
    hub, spoke = job()
    spoke.terminate().ends()
    soon(lambda: hub.state.state == "notified")
    assert not hub.supervisor.draining
    assert hub.exits(0, 0).terminate().ends() == (
        "interrupted",
        143,
        "cut short by the termination of pod spoke",
    )


def test_a_pod_that_had_finished_tells_nobody_to_stop(job):
    hub, spoke = job(gang=True)
    assert spoke.exits(0, 0).terminate().ends()[0] == "completed"
    assert hub.exits(0, 0).terminate().ends()[0] == "completed"


def test_after_a_fault_nothing_is_saved_and_both_pods_name_the_first_failure(job):
    hub, spoke = job(OBEYS, gang=True)
    rank = hub.rank().trains()
    spoke.rank().says(Raised(1, "OSError", "OSError: shard 17", (), time.monotonic()))
    rank.hears(Broken("pod spoke has a failed rank or a fault"))
    assert spoke.exits(0, 1).terminate().ends() == ("failed", 1, "rank 1 raised OSError: shard 17")
    soon(lambda: hub.attempt.notice)
    assert (hub.supervisor.draining, hub.calls) == (False, [])
    detail = "rank 1 on spoke failed first: OSError: shard 17; then rank 0 exited with code 1"
    assert hub.exits(0, 1).terminate().ends() == ("failed", 1, detail)
    assert hub.record.report.failure.pod == spoke.record.report.failure.pod == "spoke"


def test_a_rank_outside_its_loop_frees_the_others_from_waiting_for_a_save(job):
    hub, spoke = job(IGNORES, checkpoint=True, gang=True)
    rank = hub.rank().trains()
    spoke.terminate()
    rank.hears(Broken("pod spoke has a rank that is not in a training loop"))


@pytest.mark.parametrize(("key", "drains"), [("*", True), ("0/2", False), ("1/2", None)])
def test_of_the_operators_notices_only_a_suspension_drains_without_gang(job, key, drains):
    hub, spoke = job()
    spoke.supervisor.on_sidecar_message(Notice(key, "the job is going", time.time(), age=0))
    assert spoke.attempt.notice == (None if drains is None else "the job is going")
    if drains:
        soon(lambda: "after_drain" in hub.calls and "after_drain" in spoke.calls)
    else:
        assert spoke.attempt.state is AttemptState.RUNNING


def test_a_request_to_one_pod_reaches_every_rank_once_and_its_answer_is_reported(job):
    hub, spoke = job(checkpoint=True)
    ranks = [hub.rank().trains(0), spoke.rank().trains(1)]
    checkpoint = Checkpoint(3, "/out/checkpoint-3", 0.1, reason="request")
    for rank in ranks:
        spoke.supervisor.on_sidecar_message(SaveNow("7", "asked"))
        rank.hears(SaveRequest("7", stop=False)).says(Saved(checkpoint, ("7",)))
    for each, rank in zip((hub, spoke), ranks, strict=True):
        assert [result.checkpoint for result in each.state.report.saves] == [checkpoint]
        assert (len(rank.heard), each.attempt.progress.drain_checkpoint) == (1, None)


@pytest.mark.parametrize(("checkpoint", "words"), [(False, "checkpoint: auto"), (True, "are not in a")])
def test_a_request_that_cannot_be_met_is_refused_with_the_reason(pod, checkpoint, words):
    alone = pod(checkpoint=checkpoint).begin(OBEYS)
    alone.supervisor.request_save("7")
    assert words in alone.state.report.saves[0].refusal


def exchange(hub, spoke):
    ranks = [each.rank().says(Offer("resume", each.folder.name, 2)) for each in (hub, spoke)]
    for rank in ranks:
        rank.hears(Exchanged("resume", ("hub", "spoke")))


def test_a_spoke_that_restarts_first_under_the_same_key_does_not_join_the_stopped_attempt(job):
    hub, spoke = job(gang=True)
    exchange(hub, spoke)
    hub.stop(), spoke.stop()
    asked, accept = [], hub.supervisor.peers.accept
    hub.supervisor.peers.accept = lambda wake: asked.append(accept(wake)) or asked[-1]
    spoke.begin(SAVES, hub=hub)
    assert not soon(lambda: [each for each in asked if each.closed or each.admitted])[0].admitted
    exchange(hub.begin(SAVES, nodes=2), linked(spoke))


def test_a_pod_that_is_still_draining_does_not_bring_its_notice_to_the_next_attempt(job, pod):
    hub, evicted = job(IGNORES)
    evicted.terminate()
    soon(lambda: hub.attempt.notice)
    asked, accept = [], hub.supervisor.peers.accept
    hub.supervisor.peers.accept = lambda wake: asked.append(accept(wake)) or asked[-1]
    hub.stop().begin(SAVES, nodes=2)
    assert not soon(lambda: [each for each in asked if each.closed or each.admitted])[0].admitted
    linked(pod("spare").begin(SAVES, hub=hub))
    assert hub.attempt.notice is None


@pytest.mark.parametrize("replacement_comes", [True, False])
def test_a_pod_stays_only_so_long_unless_every_node_has_joined_its_next_attempt(job, pod, replacement_comes):
    hub, _ = job(stay_timeout=600)
    with hub.stop().supervisor.lock:
        hub.supervisor.stay()
    hub.begin(SAVES, nodes=2)
    if replacement_comes:
        pod("replacement").begin(SAVES, hub=hub)
        soon(lambda: hub.supervisor.peers.job.is_whole)
    hub.skipped = 601
    hub.supervisor.tick()
    assert hub.supervisor.terminating != replacement_comes
