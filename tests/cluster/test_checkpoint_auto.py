"""With `checkpoint: auto`, a plain Transformers script on a shared volume runs every step once."""

import json
import os
import re

import pytest

from tests.support.jobs import agent, job, ours, template
from tests.support.reports import metric, report_when
from tools.acceptance.jobs import PROGRAMS, steps_run
from tools.sandbox import cluster

pytestmark = pytest.mark.timeout(600)

HEALTH = "sagemaker.amazonaws.com/node-health-status"
ENDLESS = 100_000  # steps, so that a slow machine cannot let the job finish before it is disturbed


def train(namespace, replicas=2, policy=None, **settings):
    """Submits the job, and returns its pods once each has run a step."""
    assert "FRAMEWORKS_IMAGE" in os.environ, "start the sandbox with --frameworks"
    namespace.kubectl("apply", "-f", "-", body=script())
    pod = template(
        agent("/script/trainer.py", "/shared/output", str(ENDLESS)),
        spec={"volumes": [{"name": "script", "configMap": {"name": "script"}}]},
        volumeMounts=[{"name": "script", "mountPath": "/script"}],
        image=os.environ["FRAMEWORKS_IMAGE"],
    )
    earlier = len(namespace.seen)
    annotations = ours(enabled="true", checkpoint="auto", **settings)
    namespace.submit(
        job(pod, replicas=replicas, annotations=annotations, jobMaxRetryCount=1, **(policy or {}))
    )
    return training(namespace, earlier, replicas)


def script():
    data = {"trainer.py": (PROGRAMS / "trainer.py").read_text()}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "script"}, "data": data}


def training(namespace, earlier, count):
    """The `count` pods that follow the first `earlier`, once each has run a step."""
    return [pod.prints("ran step") for pod in namespace.pods(earlier + count)[earlier:]]


def saved_step(pod):
    """Waits for the pod's end, and gives the step that its record says was saved."""
    detail = pod.ends("interrupted", 143)
    step = json.loads(pod.terminated()["message"])["checkpoint"]["step"]
    assert f"step {step}" in detail
    assert "trainer: finished" not in pod.log
    return step


def assert_goes_on_from(namespace, step, ranks=(0, 1)):
    namespace.printing(f"ran step {step + 2}\n", len(ranks))
    for rank in ranks:
        steps = steps_run(namespace.seen, rank)
        assert steps == list(range(1, len(steps) + 1)), f"rank {rank} lost or repeated a step"


def test_an_eviction_loses_no_step(namespace):
    evicted, peer = train(namespace)
    step = saved_step(evicted.evict())
    assert_goes_on_from(namespace, step)
    assert "Traceback" not in peer.log
    report = report_when(namespace, lambda it: it.attempts and it.attempts[-1].resumed_step, "the resumption")
    assert (report.attempts[-1].resumed_step, report.preemptions.saved) == (step, 1)
    namespace.wait(
        lambda: metric(namespace, "preemptions_total", checkpoint="true") == 1, "its count", period=1
    )


def test_a_pod_that_is_killed_with_no_grace_costs_at_most_one_step(namespace):
    pods = train(namespace, checkpoint_on_failure="true")
    (killed,) = (pod for pod in pods if "rank 0 of 2" in pod.log)
    cluster.signal_container(killed.prints("ran step 3\n").status(), "SIGKILL")
    killed.delete("--force", "--grace-period=0")
    report = report_when(namespace, lambda it: it.attempts and it.attempts[-1].resumed_step, "the resumption")
    (saved,) = report.checkpoints
    assert (saved.reason, report.attempts[-1].resumed_step) == ("failure", saved.step)
    namespace.printing(f"ran step {saved.step + 2}\n", 2)
    for rank in (0, 1):
        steps = steps_run(namespace.seen, rank)
        assert len(steps) - len(set(steps)) <= 1 and {*range(1, saved.step), saved.step + 1} <= {*steps}
    told = f"rank 0 on {killed.name} vanished with its node; the survivors saved step {saved.step} to "
    assert told in namespace.event("RankLost")["message"]
    assert told in cluster.run("hyperpod-graceful", "status", "job", "-n", namespace.name).stdout


def test_a_suspension_and_its_end_lose_no_step(namespace):
    pods = train(namespace)
    namespace.suspend()
    (step,) = {saved_step(pod) for pod in pods}
    namespace.suspend(False)
    assert_goes_on_from(namespace, step)


def test_shrinking_and_growing_lose_no_step(namespace):
    pods = train(namespace, policy={"workloadMode": "Deployment"})
    namespace.change_job("/spec/replicaSpecs/0/replicas", 1)
    (stays,) = namespace.printing("rank 0 of 1 ran step")
    (surplus,) = set(pods) - {stays}
    surplus.ends("interrupted", 143)
    namespace.change_job("/spec/replicaSpecs/0/replicas", 2)
    (added,) = training(namespace, 2, 1)
    assert_goes_on_from(
        namespace, int(re.search(r"ran step (\d+)\n", added.prints("ran step", 2).log)[1]), [0]
    )


def assert_saved_and_still_training(namespace, pods, step):
    folder = f"/run/tests/{namespace.name}/output/checkpoint-{step}"
    assert json.loads(cluster.on_node("cat", f"{folder}/trainer_state.json"))["global_step"] == step
    assert_goes_on_from(namespace, step)
    assert namespace.seen == pods
    assert not any("attempt 1" in pod.timeline for pod in pods)


@pytest.mark.long
def test_the_checkpoint_command_saves_and_training_goes_on(namespace):
    pods = train(namespace)
    said = cluster.run("hyperpod-graceful", "checkpoint", "job", "-n", namespace.name).stdout
    step = int(re.search(r"/shared/output/checkpoint-(\d+)", said)[1])
    assert f"step {step}" in said
    assert_saved_and_still_training(namespace, pods, step)


@pytest.mark.long
@pytest.mark.alone
def test_a_node_that_is_marked_for_replacement_makes_its_job_save(namespace):
    pods = train(namespace)
    node = pods[0].body["spec"]["nodeName"]
    try:
        cluster.kubectl("label", "node", node, f"{HEALTH}=UnschedulablePendingReplacement")
        step = int(re.search(r"step (\d+)", namespace.event("CheckpointSaved")["message"])[1])
    finally:
        cluster.kubectl("label", "node", node, f"{HEALTH}-")
    assert_saved_and_still_training(namespace, pods, step)


@pytest.mark.long
@pytest.mark.parametrize(("first", "second"), [("run", "run"), ("run", "another"), (None, None)])
def test_a_job_that_is_submitted_again_resumes_only_with_the_same_run_id(namespace, first, second):
    (pod,) = train(namespace, 1, **({"run_id": first} if first else {}))
    namespace.delete_job()
    step = saved_step(pod)
    (again,) = train(namespace, 1, **({"run_id": second} if second else {}))
    assert steps_run([again.prints("ran step", 2)])[0] == (step + 1 if second == "run" else 1)
