import json
import re
import time

import pytest

from hyperpod_graceful.kinds import job_of
from hyperpod_graceful.model.pods import read_pod
from tests.support.jobs import TOGETHER, WORKER, agent, job, ours, template

GANG = ours(enabled="true", gang="true")
POST_TRAIN = (f"--post-train-script={WORKER}", "--post-train-args=--name post --finish")
LATE = {"stand-in/sees-deletion": "late"}
READ_STATUS = "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8080/status').read().decode())"
# Passes SIGTERM on and keeps its pod, so that the peer's workers end by themselves before any /stop.
LINGERING = (
    "bash",
    "-c",
    "trap 'kill $!; until [ -e go ]; do sleep 0.1; done; exit' TERM; \"$@\" & wait",
    "-",
)


def train_together(namespace, *wrapper, **options):
    pod = template([*wrapper, *agent(*POST_TRAIN, TOGETHER)])
    namespace.submit(job(pod, replicas=2, cleanPodPolicy="None", **options))
    return namespace.printing("training from step 0", 2)


def saved(pod):
    return re.findall(r"saved step (\d+) after (\d) signal", pod.log)


@pytest.mark.long
def test_a_stock_peer_runs_its_post_train_script_and_reports_completed_mid_training(namespace):
    evicted, peer = train_together(namespace, *LINGERING, annotations={}, labels=LATE)
    evicted.evict()
    peer.prints("post: training")
    assert "rank 0: finished" not in peer.log
    assert "rank 1: finished" not in peer.log


@pytest.mark.long
def test_without_gang_the_peer_never_completes_that_attempt(namespace):
    evicted, peer = train_together(namespace, *LINGERING, labels=LATE)
    namespace.touch("hold")  # or a busy machine could let the checkpoint outrun the notice
    evicted.evict()
    peer.notes("notified").exec("rm", "hold")
    peer.prints("saved step")
    assert json.loads(peer.exec("python", "-c", READ_STATUS))["status"] == "running"  # until /stop comes
    namespace.touch("go")
    evicted.ends("interrupted", 143)
    assert saved(peer) == [(saved(evicted)[0][0], "0")]
    namespace.reaches("Failed").delete_job()
    assert peer.ends("interrupted", 143) == f"cut short by the termination of pod {evicted.name}"
    assert "post:" not in peer.log
    assert "COMPLETED" not in peer.log


@pytest.mark.long
def test_with_gang_all_ranks_save_the_same_step_and_the_job_resumes_from_it(namespace):
    evicted, peer = train_together(namespace, annotations=GANG, jobMaxRetryCount=1)
    evicted.evict().ends("interrupted", 143)
    namespace.reaches("Completed")
    ((step, signals),) = saved(evicted)
    assert (signals, saved(peer)) == ("1", [(step, "1")])
    resumed = namespace.printing(f"training from step {step} ", 2)
    assert peer in resumed
    assert "faulted" not in peer.timeline  # AWS's operator may hold a fault against the node
    assert {pod.name for pod in resumed} == {evicted.name, peer.name}  # a StatefulSet uses the name again
    namespace.delete_job()
    for pod in resumed:
        pod.ends("completed", 0)
        assert pod.log.count("post: training") == 1


@pytest.mark.long
def test_with_gang_a_suspension_saves_even_if_stop_comes_first(namespace):
    labels = {"stand-in/suspends": "stop-first"}
    pod = template(agent(WORKER, "--save=2"))
    pods = namespace.submit(job(pod, replicas=2, annotations=GANG, labels=labels)).printing(": training", 2)
    namespace.suspend()
    for pod in pods:
        pod.ends("interrupted", 143)
        assert "saved after 1 signal" in pod.log


def post_notice(pod, **notice):
    address = read_pod(pod.body, job_of(pod.body)).address
    call = "import sys, urllib.request as r; u, t, b = sys.argv[1:]\n"
    call += "print(r.urlopen(r.Request(u, b.encode(), {'Authorization': 'Bearer ' + t})).read().decode())"
    body = json.dumps({"v": 1, "why": "a test", **notice})
    assert json.loads(pod.exec("python", "-c", call, f"{address.url}/v1/notice", address.token, body))[
        "delivered"
    ]


@pytest.mark.long
def test_a_deleted_spare_and_stale_notices_disturb_nobody(namespace):
    before = time.time()
    pod = template(agent(WORKER, "--save=0", "--finish-on=go"))
    pods = namespace.submit(job(pod, replicas=2, spares=1, annotations=GANG)).pods(3)
    trainers = namespace.printing(": training", 2)
    (spare,) = set(pods) - set(trainers)
    spare.delete().ends("idle", 0)
    trainers[0].notes("running")
    post_notice(trainers[0], attempt="0/2", at=before, age=time.time() - before)  # of an earlier job
    post_notice(trainers[0], attempt="1/2", at=time.time(), age=0)
    namespace.touch("go")
    for pod in trainers:
        pod.ends("completed", 0)
        assert "notified" not in pod.timeline


@pytest.mark.long
def test_an_elastic_scale_down_disturbs_nobody(namespace):
    pod = template(agent(WORKER, "--save=0.5", "--finish-on=go"))
    elastic = job(pod, replicas=2, annotations=GANG, workloadMode="Deployment")
    pods = namespace.submit(elastic).printing(": training", 2)
    namespace.change_job("/spec/replicaSpecs/0/replicas", 1)
    namespace.wait(lambda: any(pod.gone for pod in pods), "the surplus pod to go")
    stays, surplus = sorted(pods, key=lambda pod: pod.gone)
    assert surplus.ends("interrupted", 143) == "cut short by /stop"
    stays.prints(": training", 2)
    namespace.touch("go")
    stays.ends("completed", 0)
    assert "notified" not in stays.timeline
    assert re.findall(r"got (\w+)", stays.log) == ["SIGUSR1"]


@pytest.mark.long
def test_groups_that_differ_each_drain_with_their_own_settings(namespace):
    mixed = job(
        template(agent(WORKER, "--save=1"), ours(drain_signal="usr2", drain_timeout="40")), annotations=GANG
    )
    workers = template(
        agent(WORKER, "--save=1", ranks=2),
        ours(drain_timeout="2 min"),
        resources={"limits": {"nvidia.com/gpu": 2}},
    )
    mixed["spec"]["replicaSpecs"][0]["name"] = "head"
    mixed["spec"]["replicaSpecs"].append({"name": "workers", "replicas": 1, "template": workers})
    head, worker = sorted(namespace.submit(mixed).printing(": training", 2), key=lambda pod: pod.name)
    worker.prints(": training", 2)
    assert [pod.body["spec"]["terminationGracePeriodSeconds"] for pod in (head, worker)] == [45, 125]
    assert head.evict().ends("interrupted", 143) == "1 of 1 workers exited after SIGUSR2"
    worker.ends("interrupted", 143)
    assert worker.log.count("got SIGTERM") == worker.log.count("saved after 1 signal") == 2
