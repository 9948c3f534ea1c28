"""From a pod's or a job's change to the cache, the decisions and the Events."""

import json
import time
from dataclasses import replace

import pytest

from hyperpod_graceful.controller import decisions
from hyperpod_graceful.controller.decisions import Notify
from hyperpod_graceful.controller.ending_events import plan
from hyperpod_graceful.model.endings import Ending, read_ending, stored
from hyperpod_graceful.model.pods import read_pod, timestamp
from hyperpod_graceful.model.sidecar_faults import SidecarFault
from hyperpod_graceful_patch import variables
from tests.support.operator_harness import JOB, POD, MemoryKube, after

NOW = 1_000_000.0
ENDING = Ending("id", "a", NOW, "interrupted", 143, seconds=5, training="0/2")
ENDED = replace(POD, running=False, endings=(ENDING,))
WHY = "the termination of pod a"


def decided(before, pod, deleted=False, has_peers=True, now=NOW):
    return list(decisions.pod_changed(JOB, before, pod, deleted, has_peers, now))


def pod_body(metadata=None, **status):
    env = [{"name": variables.PORT, "value": "17070"}, {"name": variables.TRAINER, "value": "trainer"}]
    sidecar = {"name": "hyperpod-graceful", "image": "ours:1", "restartPolicy": "Always", "env": env}
    names = {"namespace": "team", "name": "a", "uid": "u", "labels": {"HPJob": "job"}}
    spec = {"initContainers": [sidecar], "containers": [{"name": "trainer"}]}
    return {"metadata": {**names, **(metadata or {})}, "spec": spec, "status": status}


def end(harness, **fields):
    harness.change("a", running=False, endings=(replace(ENDING, at=time.time(), **fields),))


def stored_ids(kube):
    return [ending.id for event in kube.of_kind("events") for ending in stored(event)]


def test_an_ending_is_recorded_when_it_is_new_and_tells_the_peers_when_the_drain_began():
    assert decided(POD, ENDED) == [ENDING, Notify("0/2", WHY, NOW - 5, ENDED)]
    assert decided(POD, ENDED, has_peers=False) == [ENDING]
    assert decided(ENDED, ENDED) == decided(ENDED, ENDED, deleted=True) == []


def test_an_ending_whose_event_may_have_expired_is_not_recorded_again():
    assert decided(None, ENDED, now=NOW + 3000) == []
    assert ENDING in decided(None, ENDED, now=NOW + 1000)


def test_a_suspension_is_announced_once_for_each_job_of_a_name():
    suspended = replace(JOB, suspended=True)
    befores = (None, JOB, replace(suspended, uid="earlier"), suspended)
    assert [len(list(decisions.job_changed(before, suspended, NOW))) for before in befores] == [1, 1, 1, 0]


def test_a_pod_that_is_removed_while_it_runs_ends_unknown():
    (ending,) = decided(POD, POD, deleted=True)
    assert (ending.pod, ending.outcome, ending.is_bad) == ("a", "unknown", True)
    assert decided(POD, POD) == []


def test_a_terminating_pod_is_asked_once_and_only_while_it_runs():
    going = replace(POD, terminating_since=NOW)
    assert decided(POD, going) == decided(None, going) == [Notify(None, WHY, NOW, going)]
    assert decided(going, going) == decided(POD, replace(going, running=False)) == []


@pytest.mark.parametrize(
    ("keeps", "seconds", "pod", "warned"),
    [
        (True, 0, {"holds_gpus": 8}, True),
        (False, 59, {"holds_gpus": 8}, False),
        (False, 61, {"holds_gpus": 8}, True),
        (True, 61, {}, False),
        (True, 61, {"holds_gpus": 8, "terminating_since": NOW}, False),
    ],
)
def test_a_finished_job_is_reported_when_its_gpus_will_not_be_freed(keeps, seconds, pod, warned):
    effects = decisions.job_stays_finished(replace(JOB, keeps_pods=keeps), [replace(POD, **pod)], seconds)
    assert ["8 GPUs" in effect.message for effect in effects] == [True] * warned


def test_deleting_an_old_job_leaves_its_namesake():
    def change(harness):
        harness.controller.job_changed(replace(JOB, uid="new"), deleted=False)
        harness.controller.job_changed(JOB, deleted=True)

    assert [job.uid for job in after(change).cache.jobs.values()] == ["new"]


def test_a_deleted_job_and_its_pods_leave_nothing_in_the_cache():
    def change(harness):
        harness.controller.job_changed(JOB, deleted=True)
        harness.change("a", running=False, deleted=True)

    cache = after(change, ["a"]).cache
    assert cache.jobs == cache.pods == cache.owners == {}


def test_an_event_is_written_after_the_api_server_has_failed():
    kube = MemoryKube()
    kube.failures["events"] = [503, 0, -500]
    assert stored_ids(after(end, kube=kube).kube) == ["id"]


def test_a_second_replica_stores_an_ending_no_second_time():
    kube = MemoryKube()
    for name in ("first", "first", "second"):
        after(lambda harness, name=name: end(harness, id=name, outcome="unknown"), kube=kube)
    assert stored_ids(kube) == ["first", "second"]
    assert len([path for path in kube.writes if "/events/" in path]) == 2


@pytest.mark.parametrize(("ip", "url"), [("10.0.0.1", "10.0.0.1:17070"), ("fd00::1", "[fd00::1]:17070")])
def test_a_sidecars_address_is_a_url(ip, url):
    assert read_pod(pod_body(podIP=ip), JOB.key).address.url == f"http://{url}"


@pytest.mark.parametrize(
    ("limits", "gpus"),
    [
        ({"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "32"}, 8),
        ({"nvidia.com/mig-1g.10gb": "2", "nvidia.com/mig-3g.40gb": "1"}, 3),
        ({"aws.amazon.com/neuron": "16"}, 16),
        ({"aws.amazon.com/neurondevice": "16"}, 16),
        ({"aws.amazon.com/neuroncore": "2"}, 2),
        ({"nvidia.com/gpumem": "3000", "cpu": "4"}, 0),
    ],
)
def test_a_placed_pod_holds_gpus_mig_slices_and_trainium_alike(limits, gpus):
    body = pod_body()
    body["spec"]["containers"][0]["resources"] = {"limits": limits}
    assert read_pod(body, JOB.key).holds_gpus == 0
    body["spec"]["nodeName"] = "node"
    assert read_pod(body, JOB.key).holds_gpus == gpus


def test_a_pod_terminates_from_its_deletion_or_from_the_kubelets_word():
    at = "2025-01-01T00:00:30Z"
    deleted = pod_body({"deletionTimestamp": at, "deletionGracePeriodSeconds": 30})
    evicted = pod_body(conditions=[{"reason": "TerminationByKubelet", "lastTransitionTime": at}])
    found = [read_pod(body, JOB.key).terminating_since for body in (deleted, evicted, pod_body())]
    assert found == [timestamp(at) - 30, timestamp(at), None]


def test_an_ending_is_not_stored_again_by_a_replica_that_knows_the_job_differently():
    kube = after(end).kube
    for job in (replace(JOB, uid=""), replace(JOB, size=500)):
        assert list(plan(job, kube.of_kind("events"), [ENDING])) == []


def test_a_failed_stock_exit_of_a_terminating_pod_is_no_failure_of_the_job():
    ending = read_ending("a", {"containerID": "c://1", "exitCode": 1}, NOW)
    crashed = replace(ENDED, endings=(ending,))
    assert decided(POD, crashed)[0].failure.kind == "exit"
    assert decided(POD, replace(crashed, terminating_since=NOW))[0].failure is None


def test_a_pod_that_is_older_than_the_job_is_not_its_pod():
    def change(harness):
        harness.change_job(uid="new", created=NOW)
        harness.change("old", created=NOW - 1)
        harness.change("new", created=NOW)

    harness = after(change, [])
    assert [pod.name for pod in harness.cache.injected_pods(harness.job)] == ["new"]


def waiting(reason, message="", /, restarts=0, **last):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"state": state, "restartCount": restarts, "lastState": {"terminated": last} if last else {}}


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (waiting("ImagePullBackOff"), "cannot be pulled"),
        (waiting("ErrImagePull", "no match for platform in manifest: not found"), "architecture. Build"),
        (
            waiting("RunContainerError", exitCode=128, message="exec /x: exec format error"),
            "architecture. Build",
        ),
        (waiting("CrashLoopBackOff", restarts=1, exitCode=137, reason="OOMKilled"), "(exit 137, OOMKilled)"),
        (waiting("PostStartHookError", restarts=2, exitCode=137), "postStart hook"),
        (waiting("CreateContainerConfigError", "runAsNonRoot\nx"), "cannot be created: runAsNonRoot x"),
        (waiting("PodInitializing"), None),
        (waiting("PodInitializing", restarts=1, exitCode=1), None),
        (waiting("CrashLoopBackOff", restarts=1, exitCode=0), None),  # it ends its first run on purpose
        ({"state": {"terminated": {"exitCode": 0}}, "restartCount": 3}, None),
        ({"state": {"running": {}}, "started": True, "restartCount": 5}, None),
    ],
)
def test_a_sidecar_that_keeps_the_pod_from_starting_is_named_with_its_cause(status, words):
    statuses = [{"name": "hyperpod-graceful", **status}]
    messages = [
        effect.message
        for effect in decided(None, read_pod(pod_body(initContainerStatuses=statuses), JOB.key))
    ]
    assert [words in message for message in messages] == [True] * bool(words), json.dumps(messages)
    trainer = [{"name": "trainer", "state": {"running": {}}}]
    assert (
        read_pod(pod_body(initContainerStatuses=statuses, containerStatuses=trainer), JOB.key).sidecar_fault
        is None
    )


@pytest.mark.parametrize(("then", "remembered"), [({"deleted": True}, True), ({"running": True}, False)])
def test_a_sidecars_fault_outlives_its_pod_but_not_its_recovery(then, remembered):
    def change(harness):
        harness.change("a", running=False, sidecar_fault=SidecarFault("hook", "the cause"))
        harness.change("b")
        harness.change("a", sidecar_fault=None, **then)

    harness = after(change)
    assert harness.cache.sidecar_cannot_start(JOB.uid) == ("the cause" if remembered else None)
    assert len(harness.events("SidecarCannotStart")) == 1
