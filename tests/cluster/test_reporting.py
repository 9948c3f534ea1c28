import json
import re

import pytest

from hyperpod_graceful.controller.ending_events import LARGE_JOB
from hyperpod_graceful.model.endings import stored
from tests.support.jobs import WORKER, agent, bare_pod, job, ours, template, unattended_job
from tests.support.reports import report_when
from tools.sandbox import cluster


def status(namespace, *options):
    return cluster.run("hyperpod-graceful", "status", "job", "-n", namespace.name, *options, check=False)


def logged_endings(namespace):
    log = cluster.kubectl(
        "-n", cluster.SYSTEM, "logs", f"deployment/{cluster.RELEASE}", "--all-pods", "--tail=-1"
    )
    lines = [json.loads(line.split(" ", 1)[1]) for line in log.splitlines()]
    return [line for line in lines if line["message"] == "pod ended" and line["namespace"] == namespace.name]


def test_status_shows_a_live_job_and_then_one_that_is_gone(namespace):
    pod = template(agent(WORKER, "--ignore"), ours(drain_timeout="1"))
    pods = namespace.submit(job(pod, spares=1)).pods(2)
    (trainer,) = namespace.printing(": training")
    (spare,) = set(pods) - {trainer}
    trainer.notes("train x1")
    spare.notes("ready")
    rows = json.loads(status(namespace, "-o", "json").stdout)["pods"]
    assert [(r["pod"], r["rank"], r["state"]) for r in rows] == [
        (trainer.name, 0, "running"),
        (spare.name, None, "ready"),
    ]

    namespace.delete_job()
    trainer.ends("timed-out", 124)
    spare.ends("idle", 0)
    assert [namespace.event(reason)["type"] for reason in ("PodTimedOut", "PodIdle")] == ["Warning", "Normal"]
    assert namespace.event("PodIdle")["involvedObject"]["kind"] == "HyperPodPyTorchJob"
    report_when(namespace, lambda report: len(report.endings) == 2, "both endings")
    lines = status(namespace).stdout.splitlines()
    header, first, second = lines[[line[:4] for line in lines].index("POD ") :][:3]
    assert header.split() == ["POD", "RANK", "STATE", "EXIT", "DRAIN", "CAUSE"]
    assert re.match(rf"{trainer.name} +0 +timed-out +124 +[\d.]+s +killed at the deadline: rank 0", first)
    assert second.split()[:4] == [spare.name, "-", "idle", "0"]

    assert sorted(line["outcome"] for line in logged_endings(namespace)) == ["idle", "timed-out"]
    for series in ('outcomes_total{outcome="timed-out"}', "drain_seconds_sum", "injections_total"):
        assert sum(cluster.operator_metric(series)) >= 1


@pytest.mark.long
def test_a_large_jobs_endings_share_an_event_and_each_is_logged_once(namespace):
    count = LARGE_JOB + 14
    namespace.create(unattended_job(replicas=count), *(bare_pod(f"p{rank}") for rank in range(count)))
    # These pods never run, so we play the kubelet's part of reporting their end.
    for rank in range(count):
        record = json.dumps({"v": 1, "outcome": "interrupted", "seconds": 2.5, "detail": "x", "rank": rank})
        end = {"exitCode": 143, "message": record, "containerID": f"test://{rank}"}
        end["finishedAt"] = namespace.pods(count)[rank].body["metadata"]["creationTimestamp"]
        patch = {"status": {"containerStatuses": [{"name": "trainer", "state": {"terminated": end}}]}}
        namespace.kubectl("patch", "pod", f"p{rank}", "--subresource=status", "--patch", json.dumps(patch))
    namespace.wait(lambda: len(logged_endings(namespace)) >= count, "every ending", period=1)
    event = namespace.event("PodInterrupted")
    assert len(stored(event)) == len(logged_endings(namespace)) == count
    assert event["message"].startswith(f"{count} pods ended interrupted")
    report_when(namespace, lambda report: len(report.endings) == count, "every ending")
    assert [row["rank"] for row in json.loads(status(namespace, "-o", "json").stdout)["pods"]] == list(
        range(count)
    )


def test_an_agent_without_the_patch_gets_a_line_and_an_event(namespace):
    pod = namespace.submit(
        job(template(["env", "-u", "PYTHONPATH", "/opt/conda/bin/hyperpodrun", WORKER]))
    ).pod()
    pod.notes("the agent is up without the patch")
    assert pod.name in namespace.event("AgentUnpatched")["message"]
    assert "runs without the patch" in status(namespace).stdout


def test_a_finished_job_that_holds_gpus_and_a_rank_mismatch_are_reported(namespace):
    pod = template(agent(WORKER, "--finish"), resources={"limits": {"nvidia.com/gpu": 2}})
    namespace.submit(job(pod, ranks=2, cleanPodPolicy="None")).pod().notes(
        "1 rank(s) but NPROC_PER_NODE is 2"
    )
    assert "still hold 2 GPUs" in namespace.event("FinishedJobHoldsGPUs")["message"]
