"""Indexed and plain Jobs under Kubernetes' own controller, with no stand-in."""

import json
import re

import pytest

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful_patch import variables
from tests.support.jobs import TOGETHER, ours
from tests.support.other_kinds import (
    GANG,
    PLAIN,
    RunningJob,
    assert_resumes,
    indexed_job,
    saved_step,
    variable,
)
from tests.support.reports import metric, report_when, reports

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=pytest.mark.long)])
def test_an_eviction_spends_one_retry_and_loses_no_step(namespace, index):
    job = RunningJob(namespace, indexed_job())
    pods = job.training()
    pods[index].evict().ends("interrupted", 143)
    resumed = assert_resumes(job, saved_step(pods))
    assert pods[1 - index] in resumed
    assert (job.body["status"]["failed"], len(namespace.seen)) == (1, 3)

    report = report_when(namespace, lambda it: it.verdict == "completed" and not it.pods_left, "the verdict")
    assert (report.kind, report.run_id) == ("Job", job.body["metadata"]["uid"])
    assert [attempt.outcome for attempt in report.attempts] == ["interrupted", "completed"]
    assert namespace.event("PodInterrupted")["involvedObject"]["kind"] == "Job"
    assert json.loads(job.cli("status", "-o", "json").stdout)["kind"] == "Job"
    assert metric(namespace, "preemptions_total") == 1


@pytest.mark.long
@pytest.mark.parametrize("annotations", [{}, GANG], ids=["stock", "enabled"])
def test_an_eviction_fails_a_stock_job_that_has_one_retry_and_not_an_enabled_one(namespace, annotations):
    job = RunningJob(namespace, indexed_job(PLAIN, annotations))
    evicted, peer = sorted(namespace.printing("the loop begins", 2), key=lambda pod: pod.name)
    evicted.evict()
    if annotations:
        peer.prints("the loop begins", 2)
        assert job.body["status"]["failed"] == 1
    else:
        assert (job.ends(), peer.finished()["exitCode"]) == ("Failed", 1)
        assert reports(namespace) == []


@pytest.mark.long
def test_a_suspension_drains_all_pods_without_their_service_and_spends_no_retry(namespace):
    objects = indexed_job(backoffLimit=0)
    job = RunningJob(namespace, objects)
    pods = job.training()
    namespace.kubectl("delete", "service", "job")
    job.suspend()
    for pod in pods:
        pod.ends("interrupted", 143)
    report_when(namespace, lambda report: report.verdict == "suspended", "the suspension")
    namespace.create(objects[1])
    job.suspend(False)
    assert_resumes(job, saved_step(pods))


@pytest.mark.long
def test_a_ranks_failure_fails_the_job_and_is_named(namespace):
    script = "import os, time\nif os.environ['RANK'] == '1': raise ValueError('bad batch')\ntime.sleep(600)"
    job = RunningJob(namespace, indexed_job(["--no-python", "python", "-c", script], backoffLimit=0))
    assert job.ends() == "Failed"
    report = report_when(namespace, lambda it: it.verdict == "failed" and it.first_failure, "the failure")
    assert (report.first_failure.rank, report.first_failure.message) == (1, "ValueError: bad batch")
    assert job.cli("wait").returncode == 1


@pytest.mark.long
def test_a_termination_during_start_up_does_not_complete_its_index(namespace):
    # This command ends with 0 on SIGTERM, which would complete the index for good.
    command = ["sh", "-c", "trap 'exit 0' TERM; echo installing; sleep 600 & wait"]
    job = RunningJob(namespace, indexed_job(command=command, pods=1))
    first = namespace.pod().prints("installing").evict()
    assert first.terminated()["exitCode"] == 143
    namespace.printing("installing", 2)
    assert "succeeded" not in job.body["status"]


@pytest.mark.long
def test_a_job_that_is_deleted_saves_and_its_successor_is_another_run(namespace):
    job = RunningJob(namespace, indexed_job())
    pods = job.training()
    job.delete()
    for pod in pods:
        pod.ends("interrupted", 143)
    again = RunningJob(namespace, indexed_job())
    resumed = assert_resumes(again, saved_step(pods))  # this script finds its own checkpoint
    assert {variable(pod, variables.RUN_ID) for pod in resumed} == {again.body["metadata"]["uid"]}
    report_when(namespace, lambda report: report.verdict == "completed", "the second verdict")
    assert [report.verdict for report in reports(namespace)] == ["deleted", "completed"]


@pytest.mark.long
def test_an_eviction_leaves_the_other_trainings_of_a_sweep_alone(namespace):
    RunningJob(namespace, indexed_job(command=["torchrun", "--standalone", *PLAIN]))
    evicted, other = namespace.printing("the loop begins", 2)
    evicted.evict().ends("interrupted", 143)
    namespace.printing("the loop begins", 3)
    assert other.log.count("the loop begins") == 1
    assert not re.search("notified|draining", other.timeline)


def test_a_plain_job_of_one_pod_is_protected_only_if_it_asks(namespaces):
    namespace = namespaces(annotations=ours(enabled="true", kinds="Job"))
    command = ["torchrun", "--standalone", TOGETHER]
    body = indexed_job(command=command, pods=1, completionMode="NonIndexed", podReplacementPolicy="Failed")[0]
    no_retry = indexed_job(command=command, pods=1, completionMode="NonIndexed", backoffLimit=0)[0]
    no_retry["spec"]["template"]["spec"]["volumes"] = namespace.volumes
    assert "eviction-fails-job" in namespace.admit(no_retry)[1]

    job = RunningJob(namespace, [body])
    (first,) = namespace.printing("training from step 0")
    first.evict().ends("interrupted", 143)
    namespace.printing(f"training from step {saved_step([first])} ")
    assert job.cli("wait").returncode == 0
    report = report_when(namespace, lambda it: it.verdict == "completed" and not it.pods_left, "the verdict")
    assert [attempt.outcome for attempt in report.attempts] == ["interrupted", "completed"]

    backup = indexed_job(command=["true"], pods=1, completionMode="NonIndexed")[0]
    RunningJob(namespace, [{**backup, "metadata": {"name": "backup"}}])
    assert not is_injected(namespace.pods(3)[2].body)
    assert (len(reports(namespace)), namespace.events("InjectionMissed")) == (1, [])
