"""Once a job, its pods and its Events are gone, `status` and `wait` still say how it ended, and why."""

import contextlib
import json
import os
import subprocess

import pytest

from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from tests.support.jobs import TOGETHER, WORKER, agent, job, ours, template
from tools.sandbox import cluster

MISHAP = "/programs/mishap.py"


def cli(namespace, *words):
    return cluster.run("hyperpod-graceful", "-n", namespace.name, *words, check=False)


@contextlib.contextmanager
def api_server_down():
    """Kills it, and holds the sandbox's loop that would start it again."""
    server = cluster.on_node("cat", "/run/kube-apiserver.pid").strip()
    loop = cluster.on_node("cut", "-d", " ", "-f4", f"/proc/{server}/stat").strip()
    cluster.on_node("sh", "-c", f"kill -STOP {loop} && kill -KILL {server}")
    try:
        yield
    finally:
        cluster.on_node("sh", "-c", f"kill -CONT {loop}")


def status(namespace):
    done = cli(namespace, "status", "job", "-o", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def reported(namespace, condition, what):
    def holds():
        return any(condition(report["status"]) for report in namespace.get("jobreports")["items"])

    namespace.wait(holds, f"a report with {what}", period=0.5)


def morning_after(namespace, verdict):
    """Deletes all but the report, and returns what `status` then knows."""
    namespace.kubectl("delete", HYPERPOD.plural, "job", "--ignore-not-found")
    namespace.wait(lambda: all(pod.gone for pod in namespace.seen), "the pods to go")
    ran = {pod.name for pod in namespace.seen if pod.log}
    reported(
        namespace,
        lambda report: "gone" in report and ran <= {ending["pod"] for ending in report["endings"]},
        "the job's deletion and every pod's ending",
    )
    namespace.kubectl("delete", "--raw", f"/api/v1/namespaces/{namespace.name}/events")
    known = status(namespace)
    assert (known["verdict"], known["exists"]) == (verdict, False), known
    assert cli(namespace, "wait", "job").returncode == int(verdict != "completed")
    return known


def test_the_rank_that_raised_is_named_and_not_those_that_lost_it(namespace):
    namespace.submit(job(template(agent("/programs/collective.py")), replicas=2)).printing(": training", 2)
    (culprit,) = namespace.printing("rank 1: training")
    namespace.touch("go")
    waited = cli(namespace, "wait", "job", "--timeout=2m")
    assert waited.returncode == 1 and waited.stdout.startswith("job  failed after"), waited

    failure = morning_after(namespace, "failed")["firstFailure"]
    assert (failure["rank"], failure["pod"]) == (1, culprit.name)
    assert any("collective.py" in line for line in failure["lines"])
    _, where, why, *_ = cli(namespace, "status", "job").stdout.splitlines()
    node = culprit.body["spec"]["nodeName"]
    assert where.startswith(f"first failure: rank 1 on {culprit.name} (node {node}) at ")
    assert why == "  OSError: shard 17 is truncated"


@pytest.mark.long
def test_a_success(namespace):
    namespace.submit(job(template(agent(WORKER, "--finish-on=go")), replicas=2)).printing(": training", 2)
    assert cli(namespace, "wait", "job", "--timeout=100ms").returncode == 124
    namespace.reaches("Running")
    refused = cli(namespace, "checkpoint", "job", "--timeout=2m")
    assert refused.returncode == 1 and "job did not save: " in refused.stderr, refused
    namespace.touch("go")
    assert cli(namespace, "wait", "job", "--timeout=2m").returncode == 0

    known = morning_after(namespace, "completed")
    assert known["firstFailure"] is None
    assert [each["outcome"] for each in known["attempts"]] == ["completed"]
    assert [row["outcome"] for row in known["pods"]] == ["completed"] * 2
    assert cli(namespace, "status").stdout.splitlines()[1].split()[:2] == ["job", "completed"]


@pytest.mark.long
def test_a_crash_loop_before_the_agent(namespace):
    script = "echo 'ERROR: No matching distribution found for torhc' && false && hyperpodrun train.py"
    namespace.submit(job(template(["sh", "-c", script])))
    reported(namespace, lambda report: "firstFailure" in report, "a first failure")
    namespace.delete_job()
    namespace.wait(lambda: namespace.pod().gone, "the pod to go")

    failure = morning_after(namespace, "deleted")["firstFailure"]
    assert (failure["kind"], failure["rank"], failure["pod"]) == ("command", None, namespace.pod().name)
    assert "No matching distribution found for torhc" in cli(namespace, "status", "job").stdout


@pytest.mark.long
def test_the_rank_that_hung_is_named_with_its_stack(namespace):
    pod = template(agent(MISHAP, "hang", ranks=2), ours(drain_timeout="3"))
    namespace.submit(job(pod, replicas=2, ranks=2)).printing(": training", 2)
    namespace.touch("go")
    (culprit,) = namespace.printing("reading a shard")

    failure = morning_after(namespace, "deleted")["firstFailure"]
    assert (failure["kind"], failure["rank"], failure["pod"]) == ("deadline", 3, culprit.name), failure
    assert any("read_next_shard" in line for line in failure["lines"])


@pytest.mark.long
def test_an_oom_kill_is_named(namespace):
    pod = template(agent(MISHAP, "oom"), resources={"limits": {"memory": "900Mi"}})
    namespace.submit(job(pod, replicas=2)).printing(": training", 2)
    (culprit,) = namespace.printing("rank 1: training")
    namespace.touch("go")
    namespace.reaches("Failed")

    failure = morning_after(namespace, "failed")["firstFailure"]
    assert (failure["kind"], failure["pod"]) == ("oom", culprit.name), failure
    assert "OOM" in failure["message"]


@pytest.mark.long
def test_a_preemption_with_a_resume_is_no_failure(namespace):
    pod = template(agent(TOGETHER), ours(gang="true"))
    namespace.submit(job(pod, replicas=2, jobMaxRetryCount=1)).printing("training from step 0", 2)[1].evict()
    assert cli(namespace, "wait", "job", "--timeout=3m").returncode == 0

    known = morning_after(namespace, "completed")
    assert known["firstFailure"] is None
    attempts = [(each["outcome"], each["preempted"]) for each in known["attempts"]]
    assert attempts == [("interrupted", True), ("completed", False)]


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.skipif("KIND_NODE" in os.environ, reason="it needs the sandbox's record of the API server's pid")
def test_wait_outlives_a_restart_of_the_api_server(namespace):
    namespace.submit(job(template(agent(WORKER, "--finish-on=go")))).reaches("Running")
    command = ["hyperpod-graceful", "wait", "job", "-n", namespace.name, "--timeout=4m"]
    with subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as waiting:
        cli(namespace, "status", "job")  # It is as slow to start as `wait`, which has then had a first look.
        with api_server_down():  # It could otherwise be back between two of `wait`'s polls.
            assert "Trying again" in waiting.stderr.readline()
        namespace.touch("go")
        out, err = waiting.communicate()
    assert waiting.returncode == 0 and out.startswith("job  completed"), (out, err)
