"""No worse than without us, whatever happens to the operator or the API server."""

import json
import os

import pytest

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from tests.support.jobs import WORKER, agent, bare_pod, job, ours, template, unattended_job
from tests.support.stream import every_pod_injected
from tools import images
from tools.sandbox import cluster
from tools.sandbox.cluster import RELEASE, SYSTEM
from tools.waiting import until

pytestmark = pytest.mark.alone

ON = ours(enabled="true")


def assert_watching(namespace):
    """This Event takes the webhook, the watch on jobs and the watch on pods."""
    namespace.create(unattended_job(cleanPodPolicy="None"))
    # On the real node, because Kubernetes deletes a pod whose node does not exist.
    scheduled, gpus = {"schedulerName": "default-scheduler"}, {"limits": {"nvidia.com/gpu": 4}}
    env = [{"name": "NNODES", "value": "1"}]
    namespace.create(bare_pod(spec=scheduled, command=agent(WORKER), env=env, resources=gpus))
    failed = json.dumps({"status": {"conditions": [{"type": "Failed", "status": "True"}]}})
    namespace.kubectl(
        "patch", HYPERPOD.plural, "job", "--subresource=status", "--type=merge", "--patch", failed
    )
    assert is_injected(namespace.pod().body)
    assert "4 GPUs" in namespace.event("FinishedJobHoldsGPUs")["message"]


def assert_never_restarted():
    assert [status["restartCount"] for status in cluster.operator_containers()] == [0, 0]


@pytest.mark.long
def test_killing_each_replica_and_upgrading_misses_no_injection(namespace, reinstall):
    with every_pod_injected(namespace):
        for pod, options in zip(cluster.operator_pods(), ([], ["--force", "--grace-period=0"]), strict=True):
            cluster.kubectl("-n", SYSTEM, "delete", "pod", pod["metadata"]["name"], *options)
            cluster.settle_operator()
        reinstall("maxDrainTimeout=3h")
    assert cluster.get("-n", SYSTEM, "poddisruptionbudget", RELEASE)["status"]["disruptionsAllowed"] == 1


@pytest.mark.long
def test_a_hanging_operator_lets_pods_through_goes_unready_and_reports_them_once_afterwards(namespace):
    running = namespace.submit(job(template(agent(WORKER, "--save=1")))).pod().prints(": training")
    statuses = cluster.operator_containers()
    missed_before = sum(cluster.operator_metric("missed_pods_total"))
    try:
        for status in statuses:
            cluster.signal_container(status, "SIGSTOP")
        missed, _ = namespace.admit(bare_pod("missed", of="other", annotations=ON), "--request-timeout=10s")
        assert not is_injected(missed)
        namespace.delete_job()
        running.ends("interrupted", 143)
        cluster.kubectl("-n", SYSTEM, "wait", "--for=condition=Available=false", f"deployment/{RELEASE}")
    finally:
        for status in statuses:
            cluster.signal_container(status, "SIGCONT")
        cluster.settle_operator()
    event = namespace.event("InjectionMissed")
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "missed")
    assert namespace.event("PodInterrupted")["count"] == 1
    assert sum(cluster.operator_metric("missed_pods_total")) == missed_before + 1


def test_with_the_operator_down_only_the_fail_policy_stops_pods_and_only_a_jobs(namespace, reinstall):
    reinstall("replicas=0")
    assert not is_injected(namespace.admit(bare_pod(annotations=ON))[0])
    doctor = cluster.run("hyperpod-graceful", "doctor", check=False)
    assert (doctor.returncode, doctor.stdout.count("Fix: ")) == (1, 2)
    assert "no replica of the operator is ready" in doctor.stdout

    reinstall("replicas=0", "webhook.failurePolicy=Fail")
    with pytest.raises(AssertionError, match="failed calling webhook"):
        namespace.admit(bare_pod(annotations=ON))
    namespace.create(bare_pod("unrelated", of=None, annotations=ON), unattended_job())
    assert namespace.pod().name == "unrelated"


@pytest.mark.long
def test_the_operator_outlives_a_restart_of_the_api_server(namespaces):
    kill = (
        "pkill -KILL kube-apiserver"
        if "KIND_NODE" in os.environ
        else "kill -KILL $(cat /run/kube-apiserver.pid)"
    )
    cluster.on_node("sh", "-c", kill)
    until(
        lambda: cluster.run("kubectl", "get", "--raw", "/readyz", check=False).returncode == 0,
        "the API",
        120,
        0.5,
    )
    assert_watching(namespaces())
    assert_never_restarted()


@pytest.mark.long
def test_the_operator_admits_while_its_watches_are_silent_and_then_recovers(namespaces):
    namespace = namespaces()
    api = cluster.get("endpointslices", "kubernetes")
    host, port = api["endpoints"][0]["addresses"][0], str(api["ports"][0]["port"])
    relay = template(["python", "/programs/relay.py", "16443", host, port], spec={"hostNetwork": True})
    relay = namespace.submit(job(relay, name="relay", annotations={})).pod().prints("relaying")
    variables = (f"KUBERNETES_SERVICE_HOST={host}", "KUBERNETES_SERVICE_PORT=16443")
    set_env = ("-n", SYSTEM, "set", "env", f"deployment/{RELEASE}")
    try:
        cluster.kubectl(*set_env, *variables)
        cluster.await_rollout()
        assert_watching(namespaces())
        cluster.signal_container(relay.status(), "SIGUSR1")
        relay.prints("silenced")
        with every_pod_injected(namespace):
            later = namespaces()
            until(lambda: not later.admit(bare_pod())[1], "reads of the API server to work again", period=0.5)
            assert_watching(later)
        assert_never_restarted()
    finally:
        cluster.kubectl(*set_env, *(variable.split("=")[0] + "-" for variable in variables))
        cluster.await_rollout()


@pytest.mark.long
def test_uninstalling_leaves_nothing_in_the_way_and_a_crd_may_come_after_us(namespaces, reinstall):
    namespace = namespaces()
    running = namespace.submit(job(template(agent(WORKER, "--save=1")))).pod().prints(": training")
    cluster.run("helm", "uninstall", "-n", SYSTEM, RELEASE, "--wait")
    assert cluster.get("mutatingwebhookconfigurations")["items"] == []
    assert "finalizers" not in {
        **running.body["metadata"],
        **namespace.get(HYPERPOD.plural, "job")["metadata"],
    }
    namespace.delete_job()
    running.ends("interrupted", 143)
    namespace.submit(job(template(agent(WORKER, "--finish")), name="later")).pods(2)[1].prints(": training")
    assert "install the Helm chart" in cluster.run("hyperpod-graceful", "doctor", check=False).stdout
    cluster.kubectl("apply", "--dry-run=server", "-f", images.ROOT / "manifests/install.yaml")

    namespace.kubectl("delete", HYPERPOD.plural, "--all")
    cluster.kubectl("delete", "-f", cluster.CRD)
    try:
        reinstall()
        assert "warn  CRD" in cluster.run("hyperpod-graceful", "doctor", check=False).stdout
        assert is_injected(namespace.admit(bare_pod(annotations=ON))[0])
    finally:
        cluster.install_crd()
    assert_watching(namespaces())
    assert_never_restarted()
    # Both replicas started together, with no certificate, and agreed on one.
    assert len(set(cluster.operator_metric("certificate_expiry_timestamp_seconds"))) == 1
    assert len(cluster.trusted_certificates()) == 1
