"""Whole replicas, against an API server in memory and simulated sidecars."""

import asyncio
import secrets
import time
from dataclasses import replace

import pytest
from prometheus_client import REGISTRY

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster import lease as lease_module
from hyperpod_graceful.cluster.lease import Lease
from hyperpod_graceful.controller.reports import reporter, tracker
from hyperpod_graceful.controller.reports.release import idleness, is_due
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.endings import Ending, stored
from hyperpod_graceful_patch.protocol.records import (
    AttemptReport,
    Checkpoint,
    Failure,
    Incident,
    PodReport,
    Protection,
    SaveResult,
)
from tests.support.jobs import ours
from tests.support.operator_harness import JOB, POD, MemoryKube, eventually, play

ATTEMPT = AttemptReport("0/2", 0, 2, 0, began=1000)
TRAINING = PodReport("running", (ATTEMPT,), Protection(True, "transformers"))
CHECKPOINT = Checkpoint(7, "/fsx/7", 1, reason="drain", seconds_of_work_saved=30)
PREEMPTED = replace(ATTEMPT, ended=1100, outcome="interrupted", preempted=True, checkpoints=(CHECKPOINT,))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for module, name in ((tracker, "ROUND_SECONDS"), (tracker, "PAUSE_SECONDS"), (reporter, "_TICK_SECONDS")):
        monkeypatch.setattr(module, name, 0.02)
    monkeypatch.setattr(reporter, "LISTING_SECONDS", 0)


@pytest.fixture
def job():
    """In a namespace of its own, since the metrics last as long as the process."""
    return replace(JOB, namespace=secrets.token_hex(4), annotations=ours(enabled="true"), running=True)


def metric(job, name, **labels):
    return REGISTRY.get_sample_value(f"hyperpod_graceful_{name}", {"namespace": job.namespace, **labels})


def preempt(harness, name="a"):
    ending = Ending(f"id-{name}", name, time.time(), "interrupted", 143, report=PREEMPTED)
    harness.change(name, running=False, endings=(ending,))


def test_one_replica_holds_the_lease_until_it_releases_it_or_falls_silent(monkeypatch):
    kube = MemoryKube()
    first, second, third = leases = [Lease(kube, "system", "name", name) for name in "abc"]

    def holders():
        for lease in leases:
            lease.contend()
        return [lease.held for lease in leases]

    assert holders() == holders() == [True, False, False]
    assert second.other_has_stored(time.monotonic() - 600) and not second.other_has_stored(
        time.monotonic() - 1
    )
    asyncio.run(first.release())
    del leases[0]
    assert (first.held, holders()) == (False, [True, False])
    later = time.monotonic() + 16
    monkeypatch.setattr(lease_module.time, "monotonic", lambda: later)
    third.contend()
    assert (second.held, third.held) == (False, True)


@pytest.mark.parametrize("failures", [[], [503, 409], [-500]], ids=["none", "refused", "answer lost"])
def test_a_takeover_stores_and_counts_everything_once(job, failures):
    async def scenario(start, sidecars):
        kube = MemoryKube()
        replicas = [start("ab", kube, job, name) for name in ("first", "second")]
        await replicas[0].report_when(bool)
        kube.failures["jobreports"] = list(failures)
        for replica in replicas:
            preempt(replica)
        await replicas[0].report_when(lambda report: report.endings)
        await eventually(lambda: metric(job, "preemptions_total", checkpoint="true"))

        # Only the replica that waits sees the second pod end.
        await replicas[0].lease.release()
        preempt(replicas[1], "b")
        replicas[1].lease.contend()
        report = await replicas[1].report_when(lambda report: len(report.endings) == 2)
        await eventually(lambda: len(kube.of_kind("events")) >= 2)
        assert sorted(each.id for event in kube.of_kind("events") for each in stored(event)) == [
            "id-a",
            "id-b",
        ]
        assert (report.outcomes.interrupted, report.preemptions.saved) == (2, 1)
        assert (metric(job, "preemptions_total", checkpoint="true"), metric(job, "kept_seconds_total")) == (
            1,
            30,
        )

    play(scenario)


def test_a_replica_that_loses_the_lease_while_it_asks_a_pod_writes_nothing(job):
    async def scenario(start, sidecars):
        harness = start("a", job=job)

        async def lose_the_lease(_pod):
            await harness.lease.release()
            return TRAINING

        harness.sidecars.report = lose_the_lease
        await eventually(lambda: not harness.lease.held)
        await harness.controller.reporter.close(30)
        assert harness.kube.of_kind("jobreports") == []

    play(scenario)


def test_jobs_that_do_not_train_start_no_work(job):
    async def scenario(start, sidecars):
        harness = start("", job=replace(job, covered=False))
        before = asyncio.all_tasks()
        for number in range(3):
            harness.change_job(name=f"backup-{number}", uid=str(number))
        assert asyncio.all_tasks() == before

    play(scenario)


def test_a_job_that_stops_asking_for_us_is_followed_while_its_injected_pods_last(job):
    async def scenario(start, sidecars):
        kube = MemoryKube()
        first, second = (start("a", kube, replace(job, covered=False), name) for name in ("first", "second"))
        await first.report_when(bool)
        await first.controller.reporter.close(30)
        await second.controller.reporter.close(30)
        await first.lease.release()
        second.lease.contend()
        second.change_job(finished=True)
        assert await second.report_when(lambda report: report.verdict == "completed")

    play(scenario)


def test_a_pod_whose_job_is_gone_finds_its_report_and_the_sweep_closes_one_with_no_job(job):
    async def scenario(start, sidecars):
        first = start("a", job=job)
        await first.report_when(bool)
        await first.controller.reporter.close(30)
        second = start("", first.kube, replace(job, name="another", uid="other", annotations={}))
        await second.controller.reporter.sweep()
        await second.report_when(lambda report: report.verdict == "deleted" and report.gone)
        second.job = job  # the pod is the first job's, which this replica has never seen
        preempt(second)
        await second.report_when(lambda report: report.outcomes.interrupted == 1)
        (event,) = await eventually(lambda: second.events("PodInterrupted"))
        assert (event["involvedObject"]["uid"], len(first.kube.of_kind("jobreports"))) == (job.uid, 1)

    play(scenario)


def test_every_pod_is_asked_about_a_failed_attempt_and_an_unprotected_job_gets_an_event(job):
    async def scenario(start, sidecars):
        names = [f"p{number}" for number in range(9)]
        sidecars.reports = dict.fromkeys(
            names, replace(TRAINING, protection=Protection(False, None, ("why",)))
        )
        harness = start(names, job=job)
        running = asyncio.create_task(harness.controller.reporter.run())
        (event,) = await eventually(lambda: harness.events("JobUnprotected"))
        assert event["message"].endswith("work: why")
        await eventually(lambda: metric(job, "unprotected_jobs") == 1)
        running.cancel()
        for name in names:
            failure = Failure("exit", "", "", name, 0, 5, is_secondary=name != "p7")
            attempts = (
                replace(ATTEMPT, ended=1100, outcome="failed", failure=failure),
                replace(ATTEMPT, began=1200),
            )
            sidecars.reports[name] = PodReport("running", attempts)
        report = await harness.report_when(
            lambda report: report.first_failure and not report.first_failure.is_secondary
        )
        assert report.first_failure.node == "node-p7"

    play(scenario)


def test_with_no_crd_the_metrics_still_move(job):
    async def scenario(start, sidecars):
        sidecars.reports = {"a": replace(TRAINING, protection=Protection(False))}
        kube = MemoryKube()
        kube.failures["jobreports"] = [404] * 1000
        harness = start("a", kube, job)
        await eventually(lambda: len(kube.failures["jobreports"]) < 1000 and harness.events("JobUnprotected"))
        preempt(harness)
        await eventually(lambda: metric(job, "preemptions_total", checkpoint="true") == 1)

    play(scenario)


def test_a_request_and_a_marked_node_each_get_one_save_and_an_answer(job):
    async def scenario(start, sidecars):
        sidecars.reports = {"spare": PodReport("ready"), "a": TRAINING}
        harness = start(["spare", "a"], job=job)
        harness.controller.node_changed("node-elsewhere", "UnschedulablePendingReboot")
        changes = {
            "r1": lambda: harness.change_job(annotations=ours(checkpoint_request="r1")),
            "node/node-a/1": lambda: harness.controller.node_changed("node-a", "UnschedulablePendingReboot"),
        }
        for identity, change in changes.items():
            change()
            await eventually(lambda identity=identity: identity in [sent["id"] for _, sent in sidecars.saves])
            unasked = SaveResult("unasked", CHECKPOINT)
            sidecars.reports["a"] = replace(TRAINING, saves=(unasked, SaveResult(identity, CHECKPOINT)))
            report = await harness.report_when(
                lambda r, identity=identity: identity in [s.id for s in r.saves]
            )
        assert [result.id for result in report.saves] == list(changes)
        assert {(pod, sent["id"]) for pod, sent in sidecars.saves} == {
            ("a", identity) for identity in changes
        }
        await eventually(lambda: len(harness.events("CheckpointSaved")) == 2)
        assert harness.events("CheckpointSaved")[0]["type"] == "Normal"

    play(scenario)


@pytest.mark.parametrize(
    ("changes", "pod", "refusal"),
    [
        ({"suspended": True}, {"running": False}, "the job is suspended"),
        ({}, {"running": False}, "the job is not training"),
        ({}, {}, "the job is not training"),
        ({}, {"address": None}, "no sidecar of the job answers"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_with_the_reason(job, changes, pod, refusal):
    async def scenario(start, sidecars):
        harness = start("a", job=job)
        harness.change("a", **pod)
        harness.change_job(annotations=ours(checkpoint_request="r1"), **changes)
        assert refusal in (await harness.report_when(lambda report: report.saves)).saves[0].refusal
        await eventually(lambda: harness.events("CheckpointRefused"))

    play(scenario)


HOLDING = replace(POD, holds_gpus=8)
LOOPING = replace(HOLDING, running=False, restarts=2, endings=(Ending("c", "a", 0, "unknown", 1),))
FINISHED = {"finished": True, "running": True}


@pytest.mark.parametrize(
    ("state", "pods", "busy", "seconds", "after", "deleted"),
    [
        (FINISHED, [HOLDING], False, 900, 900, True),
        (FINISHED, [HOLDING], False, 899, 900, False),
        (FINISHED, [HOLDING], False, 900, None, False),
        (FINISHED, [HOLDING], True, 900, 900, False),  # still draining
        (FINISHED, [POD], False, 900, 900, False),  # no GPUs
        (FINISHED, [], False, 900, 900, False),
        (FINISHED, [HOLDING, replace(HOLDING, terminating_since=1)], False, 900, 900, False),
        ({}, [LOOPING], False, 900, 900, True),
        ({}, [LOOPING, HOLDING], False, 900, 900, True),  # the other waits for it
        ({}, [HOLDING], False, 900, 900, False),  # starting
        ({"running": True}, [HOLDING], False, 900, 900, False),  # training
        ({"running": True}, [LOOPING, HOLDING], False, 900, 900, False),  # only a spare loops
        ({}, [LOOPING, HOLDING], True, 900, 900, False),
        ({"suspended": True}, [LOOPING], False, 900, 900, False),
        ({}, [replace(LOOPING, restarts=1)], False, 900, 900, False),
        ({}, [replace(LOOPING, running=True)], False, 900, 900, False),  # this try may work
        ({}, [replace(LOOPING, pulling=True)], False, 900, 900, False),
        ({}, [LOOPING, replace(HOLDING, running=False, pulling=True)], False, 900, 900, False),
        (
            {},
            [replace(LOOPING, endings=(Ending("c", "a", 0, "failed"),))],
            False,
            900,
            900,
            False,
        ),  # an agent ran
    ],
)
def test_which_jobs_are_deleted(state, pods, busy, seconds, after, deleted):
    assert is_due(idleness(replace(JOB, **state), pods, busy), seconds, after) == deleted


def finished_job(kube, namespace, **metadata):
    """Stores a failed job with a pod that holds GPUs, and returns the job as the watch would."""
    names = {
        "namespace": namespace,
        "name": "job",
        "uid": "job-uid",
        "annotations": ours(release_after="0.3s"),
    }
    job = {
        "metadata": {**names, **metadata},
        "status": {"conditions": [{"type": "Failed", "status": "True"}]},
    }
    spec = {
        "nodeName": "n",
        "containers": [{"name": "trainer", "resources": {"limits": {"nvidia.com/gpu": 8}}}],
    }
    pod = {"metadata": {**names, "labels": {"HPJob": "job"}}, "spec": spec}
    kube.put(HYPERPOD.path(namespace, "job"), job)
    kube.put(f"/api/v1/namespaces/{namespace}/pods/a", pod)
    kube.put(f"/api/v1/namespaces/{namespace}", {"metadata": {}})
    return HYPERPOD.read_job(job)


def test_a_deletion_comes_after_the_warning_the_whole_wait_and_the_report(job):
    async def scenario(start, sidecars):
        kube, began = MemoryKube(), time.monotonic()
        harness = start("", kube, finished_job(kube, job.namespace), release=True)
        harness.change("a", holds_gpus=8)
        await eventually(lambda: not kube.of_kind("hyperpodpytorchjobs"))
        assert time.monotonic() - began >= 0.3 and harness.events("ReleaseScheduled")
        assert "has finished, and held 8 GPUs" in kube.of_kind("jobreports")[0]["status"]["released"]
        await eventually(lambda: harness.events("JobReleased") and metric(job, "released_jobs_total") == 1)

    play(scenario)


@pytest.mark.parametrize(
    "obstacle", ["off", "no report", "no event", "namesake", "annotation gone", "changed"]
)
def test_a_job_is_left_alone(job, obstacle):
    async def scenario(start, sidecars):
        kube = MemoryKube()
        watched = finished_job(kube, job.namespace)
        unseen = {"namesake": {"uid": "new"}, "annotation gone": {"annotations": {}}}
        finished_job(kube, job.namespace, **unseen.get(obstacle, {}))
        refused = {"no report": "jobreports", "no event": "events"}
        kube.failures[refused.get(obstacle)] = [403] * 10_000
        send = kube.send

        def send_and_change(method, path, *arguments, **query):
            answer = send(method, path, *arguments, **query)
            if obstacle == "changed" and (method, path) == ("GET", HYPERPOD.path(job.namespace, "job")):
                kube.put(path, answer)  # between the operator's last look and its deletion
            return answer

        kube.send = send_and_change
        harness = start("", kube, watched, release=obstacle != "off")
        harness.change("a", holds_gpus=8)
        await eventually(lambda: sidecars.polls)
        due = time.monotonic() + 0.5
        await eventually(lambda: time.monotonic() > due)
        sidecars.polls = 0
        await eventually(lambda: sidecars.polls > 5)
        assert kube.of_kind("hyperpodpytorchjobs") and not metric(job, "released_jobs_total")
        if obstacle in ("off", "no report"):
            await eventually(lambda: harness.events("ReleaseBlocked"))

    play(scenario)


@pytest.mark.parametrize("check", ["checked", "unchecked: no witness", "inexact: other data"])
def test_a_resume_has_one_event_with_its_verdict(job, check):
    async def scenario(start, sidecars):
        is_inexact = check.startswith("inexact")
        incidents = (Incident("inexact-resume", check),) * is_inexact
        attempt = replace(ATTEMPT, resumed_step=7, resume_check=check, incidents=incidents)
        sidecars.reports = {"a": PodReport("running", (attempt,))}
        harness = start("a", job=job)
        await harness.report_when(lambda report: report.attempts)
        await background.settle(60)
        ((kind, reason, message),) = [
            (e["type"], e["reason"], e["message"]) for e in harness.kube.of_kind("events")
        ]
        assert (kind, reason) == (("Warning", "InexactResume") if is_inexact else ("Normal", "Resumed"))
        assert message.endswith(check)

    play(scenario)


def test_each_incident_gets_one_warning_named_after_its_kind(job):
    async def scenario(start, sidecars):
        incidents = (Incident("checkpoint-passed-by", "it differs"), Incident("save-failed", "disk full"))
        attempt = replace(ATTEMPT, resume_check="checked", incidents=incidents)
        sidecars.reports = {"a": PodReport("running", (attempt,))}
        first = start("a", job=job)
        report = await first.report_when(lambda report: report.attempts)
        assert (report.attempts[0].resume_check, report.attempts[0].incidents) == ("checked", incidents)
        await background.settle(60)
        assert sorted((e["type"], e["reason"], e["message"]) for e in first.kube.of_kind("events")) == [
            ("Warning", "CheckpointPassedBy", "attempt 1: it differs"),
            ("Warning", "SaveFailed", "attempt 1: disk full"),
        ]

        # The Events expire, and the next writer does not make them again.
        await first.controller.reporter.close(30)
        first.kube.objects = {
            path: body for path, body in first.kube.objects.items() if "/events/" not in path
        }
        second = start("a", first.kube, job)
        await second.report_when(lambda later: later.updated > report.updated and later.attempts)
        preempt(second)
        await second.report_when(lambda later: later.endings)
        await background.settle(60)
        assert not second.events("SaveFailed")

    play(scenario)


@pytest.mark.parametrize(("run_id", "warnings"), [("run", 1), ("another", 0)])
def test_a_later_job_of_the_same_run_is_told_of_the_checkpoint_that_it_did_not_find(job, run_id, warnings):
    async def scenario(start, sidecars):
        saved = replace(ATTEMPT, checkpoints=(replace(CHECKPOINT, at=1050, loop="loop"),))
        fresh = replace(ATTEMPT, began=2000, fresh_loops=("loop",))
        sidecars.reports = {"a": PodReport("running", (saved,)), "b": PodReport("running", (fresh,))}
        first = start("", job=job)
        first.change("a", run_id="run")
        await first.report_when(lambda report: report.checkpoints)
        second = start("", first.kube, replace(job, uid="second"))
        second.change("b", run_id=run_id)
        await second.report_when(lambda report: report.uid == "second" and report.attempts)
        await background.settle(60)
        found = [("step 7, /fsx/7" in e["message"], e["type"]) for e in second.events("CheckpointLost")]
        assert found == [(True, "Warning")] * warnings

    play(scenario)
