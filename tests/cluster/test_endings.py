"""How jobs end, from the container's real exit code and `kubectl logs`."""

import re

import pytest
import yaml

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from tests.support.jobs import LONG_GRACE, TOGETHER, WORKER, agent, job, template
from tests.support.marks import long_except
from tools import images
from tools.toolchain import ROOT


def reported_job(namespace, **options):
    pod = template(
        agent("--tee=3", "--log_dir=/tmp/hyperpod", WORKER, "--finish", ranks=8),
        spec={"volumes": [{"name": "tmp", "hostPath": {"path": f"/run/tests/{namespace.name}-tmp"}}]},
        volumeMounts=[{"name": "tmp", "mountPath": "/tmp"}],
        livenessProbe={"exec": {"command": ["pgrep", "-f", "hyperpodrun"]}, "timeoutSeconds": 10},
        resources={"limits": {"nvidia.com/gpu": 8}},
    )
    policy = {"cleanPodPolicy": "All", "jobMaxRetryCount": 0, "ttlSecondsAfterFinished": 0}
    return job(pod, ranks=8, **policy, **options)


def test_the_reported_job_ends_with_zero_and_no_traceback(namespace):
    pod = namespace.submit(reported_job(namespace)).pod()
    assert pod.ends("completed", 0) == "8 of 8 workers finished"
    assert len(re.findall(r"\[default\d\]:rank \d: training", pod.log)) == 8
    assert "outcome=completed" in pod.log.splitlines()[-1]
    words = [line.split()[1] for line in pod.timeline.splitlines() if " going " not in line]
    assert list(dict.fromkeys(words)) == [
        "started",
        "loading",
        "ready",
        "running",
        "completed",
        "ended",
        "leaving",
    ]
    assert pod.status("hyperpod-graceful")["state"]["terminated"]["exitCode"] == 0
    assert namespace.get(HYPERPOD.plural)["items"] == []


def test_without_the_annotation_it_ends_as_today_and_its_pod_is_untouched(namespace):
    pod = namespace.submit(reported_job(namespace, annotations={})).pod()
    assert pod.terminated()["exitCode"] == 1
    assert "asyncio.exceptions.CancelledError" in pod.log
    assert "SignalException" in pod.log
    assert pod.body["status"]["qosClass"] == "Burstable"  # or it would starve beside injected pods
    assert "graceful" not in str([pod.body["spec"], pod.body["metadata"]["labels"]])


@pytest.mark.long
@pytest.mark.parametrize("workload", long_except(("Deployment", "StatefulSet"), "StatefulSet"))
def test_two_trainers_complete_and_the_spare_is_idle_at_once(namespace, workload):
    pod = template(agent(TOGETHER, "--short"), spec=LONG_GRACE)
    pods = namespace.submit(job(pod, replicas=2, spares=1, workloadMode=workload)).pods(3)
    trainers = namespace.printing("finished\n", 2)
    for pod in pods:
        assert pod.body["metadata"]["ownerReferences"][0]["kind"] == workload.replace(
            "Deployment", "ReplicaSet"
        )
        pod.ends(*(("completed", 0) if pod in trainers else ("idle", 0)))


@pytest.mark.long
def test_a_stock_spare_ignores_sigterm_and_is_killed(namespace):
    pod = template(agent(WORKER, "--finish"), spec=LONG_GRACE)
    pods = namespace.submit(job(pod, spares=1, annotations={}, cleanPodPolicy="None")).pods(2)
    (trainer,) = namespace.printing(": training")
    (spare,) = set(pods) - {trainer}
    namespace.reaches("Completed")
    assert spare.delete("--grace-period=3").terminated()["exitCode"] == 137
    assert "SignalException" not in spare.log
    # The trainer does answer SIGTERM, in however long it takes to unload torch.
    namespace.delete_job()
    assert trainer.terminated()["exitCode"] == 1
    assert "SignalException" in trainer.log


@pytest.mark.long
def test_a_worker_that_exits_three_gives_three_after_stop(namespace):
    pod = namespace.submit(
        job(template(agent(WORKER, "--fail=3", ranks=2)), ranks=2, cleanPodPolicy="None")
    ).pod()
    namespace.reaches("Failed")
    pod.prints("AgentState.STOPPING to AgentState.READY")
    namespace.delete_job()
    assert pod.ends("failed", 3) == "rank 1 exited with code 3"
    assert namespace.event("PodFailed")["type"] == "Warning"


@pytest.mark.long
def test_a_failed_attempt_and_then_a_good_one_is_completed(namespace):
    pod = namespace.submit(
        job(template(agent(WORKER, "--fail=3", "--first-attempt-only")), jobMaxRetryCount=1)
    ).pod()
    pod.ends("completed", 0)
    assert "faulted   rank 0 exited with code 3" in pod.timeline


def test_a_job_deleted_mid_training_is_interrupted_and_its_grace_period_fits_the_drain(namespace):
    drain = {"hyperpod-graceful/drain-timeout": "1m"}
    pod = namespace.submit(job(template(agent(WORKER, "--save=1"), drain))).pod().prints(": training")
    assert pod.body["spec"]["terminationGracePeriodSeconds"] == 65
    namespace.delete_job()
    pod.ends("interrupted", 143)
    assert "saved after 1 signal" in pod.log


@pytest.mark.long
def test_the_quickstart_example_completes(namespace):
    example = (ROOT / "manifests/quickstart.yaml").read_text().replace("your-training-image", images.TRAINING)
    namespace.create(yaml.safe_load(example))
    pod = namespace.pod()
    pod.ends("completed", 0)
    assert is_injected(pod.body)
    assert "rank 1 counts 2 ranks" in pod.log
