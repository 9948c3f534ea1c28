"""How reports are written, counted and expired. test_morning_after.py has what `status` makes of them."""

import json

import pytest

from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.endings import stored
from tests.support.jobs import TOGETHER, WORKER, agent, job, ours, template
from tests.support.reports import final_report, metric, report_when, reports, status_of_deleted_job
from tools.sandbox import cluster
from tools.sandbox.cluster import RELEASE, SYSTEM

GPUS = {"limits": {"nvidia.com/gpu": 1}}
FAILED_INSTALL = [
    "sh",
    "-c",
    "echo ERROR: No matching distribution found for torhc; false && hyperpodrun x.py",
]


def can_i(verb, resource, user, namespace):
    words = ("auth", "can-i", verb, resource, f"--as={user}", "-n", namespace.name)
    return cluster.run("kubectl", *words, check=False).stdout.strip() == "yes"


def writer():
    return cluster.get("-n", SYSTEM, "lease", RELEASE)["spec"]["holderIdentity"]


def test_a_retried_attempt_is_reported_and_a_name_that_is_used_again_gets_a_new_report(namespace):
    pod = template(agent(WORKER, "--fail=3", "--first-attempt-only"), resources=GPUS)
    namespace.submit(job(pod, jobMaxRetryCount=1, cleanPodPolicy="None")).reaches("Completed")
    live = report_when(namespace, lambda report: report.verdict == "completed", "the verdict")
    assert [attempt.outcome for attempt in live.attempts] == ["failed", "completed"]
    assert (live.attempts[0].failure.summary, live.endings) == ("exited with code 3", ())
    assert ("enabled", "true", "job") in [(each.name, each.value, each.source) for each in live.settings]
    _, name, verdict, *rest = namespace.kubectl("get", "jobreports", "--no-headers").split()
    assert (name, verdict) == ("job", "completed") and "2 exited with code 3" in " ".join(rest)
    assert status_of_deleted_job(namespace)["verdict"] == "completed"
    (first,) = reports(namespace)
    assert metric(namespace, "gpu_seconds_total") == pytest.approx(sum(vars(first.gpu_seconds).values()))
    assert first.gpu_seconds.held > 0 < first.gpu_seconds.starting

    namespace.submit(job(template(FAILED_INSTALL)))
    failure = report_when(
        namespace, lambda r: r.uid != first.uid and r.first_failure, "a crash"
    ).first_failure
    assert (failure.kind, failure.lines) == ("command", ("ERROR: No matching distribution found for torhc",))
    assert "the command ended before the agent started (exit 1)" in namespace.event("PodUnknown")["message"]
    assert status_of_deleted_job(namespace)["verdict"] == "deleted"
    assert reports(namespace)[0] == first


def test_viewers_may_read_reports_and_the_operator_may_not_delete_jobs(namespace):
    namespace.kubectl("create", "rolebinding", "viewer", "--clusterrole=view", "--user=viewer")
    namespace.wait(lambda: can_i("list", "jobreports", "viewer", namespace), "the right to read", period=0.5)
    assert not can_i("update", "jobreports", "viewer", namespace)
    assert not can_i("delete", HYPERPOD.plural, f"system:serviceaccount:{SYSTEM}:{RELEASE}", namespace)


@pytest.mark.long
def test_a_preemption_is_counted_once_and_the_resumed_attempt_is_another(namespace):
    gang = ours(enabled="true", gang="true")
    namespace.submit(job(template(agent(TOGETHER)), replicas=2, annotations=gang)).printing(": training", 2)
    namespace.suspend()
    report_when(namespace, lambda report: report.verdict == "suspended" and not report.pods_left, "the pause")
    namespace.suspend(False)
    status = status_of_deleted_job(namespace.reaches("Completed"))
    assert (status["verdict"], status["firstFailure"]) == ("completed", None)
    (report,) = reports(namespace)
    assert [(each.outcome, each.preempted) for each in report.attempts] == [
        ("interrupted", True),
        ("completed", False),
    ]
    assert report.preemptions.unsaved == metric(namespace, "preemptions_total") == 1


@pytest.mark.alone
@pytest.mark.long
def test_a_roll_and_a_kill_of_the_writer_count_nothing_twice_and_state_the_gap(namespace):
    pods = template(agent(WORKER, "--save=0", "--save-until=go"), ours(drain_timeout="120"))
    namespace.submit(job(pods, replicas=2)).printing(": training", 2)
    report_when(namespace, lambda report: report.attempts, "the attempt")
    namespace.delete_job()
    namespace.printing("got SIGTERM", 2)

    # The new replicas find pods whose job is gone, and the one that writes dies as the pods end.
    cluster.kubectl("-n", SYSTEM, "rollout", "restart", f"deployment/{RELEASE}")
    cluster.await_rollout()
    namespace.wait(
        lambda: "holderIdentity" in cluster.get("-n", SYSTEM, "lease", RELEASE)["spec"], "a writer"
    )
    (holder,) = [pod for pod in cluster.operator_pods() if pod["metadata"]["name"] == writer()]
    try:
        cluster.signal_container(holder["status"]["containerStatuses"][0], "SIGSTOP")
        cluster.kubectl("-n", SYSTEM, "delete", "pod", writer(), "--force", "--grace-period=0")
        namespace.touch("go")
        report = final_report(namespace)
    finally:
        cluster.settle_operator()
    assert (report.verdict, report.attempt_count, report.outcomes.interrupted) == ("deleted", 1, 2)
    assert len(report.gaps) >= 1 and report.preemptions.unsaved == 1
    namespace.wait(lambda: len(namespace.events("PodInterrupted")) >= 2, "both Events", period=0.5)
    events = namespace.events("PodInterrupted")
    assert sorted(ending.id for event in events for ending in stored(event)) == sorted(
        e.id for e in report.endings
    )
    assert {event["involvedObject"]["uid"] for event in events} == {report.uid}


@pytest.mark.alone
@pytest.mark.long
def test_a_job_that_went_while_no_operator_ran_is_closed_and_its_report_expires(namespace, reinstall):
    pod = namespace.submit(job(template(agent(WORKER)))).pod().prints(": training")
    assert "no handler" in namespace.event("JobUnprotected")["message"]
    namespace.wait(lambda: metric(namespace, "unprotected_jobs") == 1, "the gauge", period=0.5)
    reinstall("replicas=0")
    namespace.delete_job()
    pod.terminated()
    reinstall("reports.retention=10s")
    assert final_report(namespace).verdict == "deleted"
    namespace.wait(lambda: not reports(namespace), "the report to expire", period=1)


@pytest.mark.alone
@pytest.mark.long
def test_idle_gpus_are_given_back_and_a_training_job_is_left_alone(namespaces, reinstall):
    reinstall("release.enabled=true", "reports.logText=false")
    asks = ours(enabled="true", release_after="3s")
    commands = (agent(WORKER, "--fail=3"), FAILED_INSTALL, agent(WORKER))
    finished, looping, training = spaces = [namespaces() for _ in commands]
    for namespace, command in zip(spaces, commands, strict=True):
        namespace.submit(job(template(command, resources=GPUS), annotations=asks, cleanPodPolicy="None"))
    for namespace, verdict, why in (
        (finished, "failed", "has finished"),
        (looping, "deleted", "crash-loops"),
    ):
        report = final_report(namespace)
        assert (report.verdict, namespace.get(HYPERPOD.plural)["items"]) == (verdict, [])
        assert why in report.released and why in namespace.event("JobReleased")["message"]
        assert namespace.events("ReleaseScheduled") and metric(namespace, "released_jobs_total") == 1
        assert "torhc" not in json.dumps(namespace.get("jobreports"))
    assert reports(looping)[0].gpu_seconds.crash_looping > 0
    assert (reports(training)[0].verdict, training.events("ReleaseScheduled")) == ("running", [])
