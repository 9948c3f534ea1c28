"""Builds and runs two-pod jobs of the kinds that have no agent. Each job is named `job`."""

import json
import re

from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.kinds.kind import true_conditions
from hyperpod_graceful.model.names import SIDECAR
from tests.support.jobs import TOGETHER, bare_pod, ours, template
from tools import images
from tools.sandbox import cluster
from tools.stand_in.objects import headless_service

GANG = ours(enabled="true", gang="true", drain_timeout="3m")
# A loop that has no handler, as most scripts have none.
PLAIN = [
    *("--no-python", "python", "-c"),
    "import time, torch, torch.distributed as dist\n"
    "dist.init_process_group('gloo'); print('the loop', 'begins', flush=True)\n"
    "while True: dist.all_reduce(torch.ones(1)); time.sleep(0.1)",
]


def _pod(name, command, **spec):
    # Without a request, a stock pod would starve beside other tests' injected pods.
    return template(command, name=name, spec=spec, resources={"requests": {"cpu": "100m"}})


def _job(kind, spec, annotations):
    return KINDS[kind].job_body({"name": "job", "annotations": annotations}, spec)


def job_spec(command, pods=2, **fields):
    pod = _pod("trainer", command, restartPolicy="Never", subdomain="job")
    return {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": pod, **fields}


def torchrun(master, words):
    return [
        "torchrun",
        "--nnodes=2",
        "--node_rank=$(JOB_COMPLETION_INDEX)",
        f"--master_addr={master}",
        *words,
    ]


def indexed_job(words=(TOGETHER,), annotations=GANG, command=None, **fields):
    """The Job and its Service. One retry is the least that survives an eviction."""
    spec = job_spec(command or torchrun("job-0.job", words), **{"backoffLimit": 1, **fields})
    selector = {KINDS["Job"].pod_label: "job"}
    service = headless_service({"name": "job"}, selector, publishNotReadyAddresses=True)
    return [_job("Job", spec, annotations), service]


def pytorch_job(restart_policy="OnFailure", elastic=False, **run_policy):
    group = {"restartPolicy": restart_policy, "template": _pod("pytorch", ["torchrun", TOGETHER])}
    spec = {"pytorchReplicaSpecs": {"Master": group, "Worker": group}}
    if elastic:
        policy = {"rdzvBackend": "c10d", "minReplicas": 2, "maxReplicas": 2, "maxRestarts": 100}
        spec = {"pytorchReplicaSpecs": {"Worker": {**group, "replicas": 2}}, "elasticPolicy": policy}
    return [_job("PyTorchJob", {**spec, "nprocPerNode": "1", "runPolicy": run_policy}, GANG)]


def _helper(name):
    return {"name": name, "template": {"spec": job_spec(["true"], pods=1)}}


def job_set():
    spec = job_spec(torchrun("job-workers-0-0.job", [TOGETHER]), backoffLimit=1)
    parts = [_helper("prepare"), {"name": "workers", "template": {"spec": spec}}]
    return [_job("JobSet", {"replicatedJobs": parts}, GANG)]


def train_job():
    """The TrainJob, and a runtime that has the tests' volumes."""
    pod = _pod("node", None, restartPolicy="Never")
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    node = {"name": "node", "template": {"metadata": step, "spec": {"backoffLimit": 1, "template": pod}}}
    parts = {"replicatedJobs": [_helper("dataset-initializer"), node]}
    trainer = {"numNodes": 2, "image": images.TRAINING, "command": ["torchrun", TOGETHER]}
    job = _job(
        "TrainJob", {"runtimeRef": {"name": "job", "kind": "TrainingRuntime"}, "trainer": trainer}, GANG
    )
    return [{**job, "kind": "TrainingRuntime", "spec": {"template": {"spec": parts}}}, job]


def unscheduled_pod(kind, annotations=None, **labels):
    pod = bare_pod(of=None, annotations=annotations, command=["torchrun"])
    pod["metadata"]["labels"] = {**KINDS[kind].pod_labels("job"), **labels}
    return pod


class RunningJob:
    def __init__(self, namespace, objects):
        self.namespace, objects = namespace, json.loads(json.dumps(objects))
        (body,) = [each for each in objects if each["kind"] in KINDS]
        self.kind, self.name = KINDS[body["kind"]], body["metadata"]["name"]
        self._reference = f"{self.kind.plural}.{self.kind.api_group}/{self.name}"
        for spec in _pod_specs(objects):
            spec["volumes"] = [*spec.get("volumes", ()), *namespace.volumes]
        namespace.kubectl("apply", "-f", "-", body={"apiVersion": "v1", "kind": "List", "items": objects})

    @property
    def body(self):
        return self.namespace.get(self._reference)

    def training(self):
        """The pods of rank 0 and rank 1, once both train."""
        return [self.namespace.printing(f"rank {rank}: training from step 0")[0] for rank in (0, 1)]

    def ends(self):
        """The type of the condition that it ends with."""
        ends = {"Complete", "Completed", "Succeeded", "Failed"}
        (end,) = self.namespace.wait(
            lambda: true_conditions(self.body).keys() & ends, "the job's end", period=1
        )
        return end

    def suspend(self, suspend=True):
        spec = {"runPolicy": {"suspend": suspend}} if self.kind.name == "PyTorchJob" else {"suspend": suspend}
        self.namespace.kubectl(
            "patch", self._reference, "--type=merge", "--patch", json.dumps({"spec": spec})
        )

    def delete(self):
        self.namespace.kubectl("delete", self._reference)

    def cli(self, command, *options):
        words = ["hyperpod-graceful", command, self.name, "-n", self.namespace.name, *options]
        return cluster.run(*words, check=False)


def _pod_specs(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _pod_specs(inner)


def variable(pod, name):
    return next(each["value"] for each in pod.body["spec"]["containers"][0]["env"] if each["name"] == name)


def saved_step(pods):
    """The one step that all these pods saved."""
    (step,) = {re.search(r"saved step (\d+) after 1 signal", pod.prints("saved step").log)[1] for pod in pods}
    return step


def assert_resumes(job, step):
    """The job goes on from that step and completes, and no container was restarted. Returns those pods."""
    pods = job.namespace.printing(f"training from step {step} ", 2)
    for pod in pods:
        end = pod.finished()
        assert (end["exitCode"], json.loads(end["message"])["outcome"]) == (0, "completed"), pod
        assert [pod.status(name)["restartCount"] for name in (pod.trainer, SIDECAR)] == [0, 0]
    assert job.cli("wait").returncode == 0
    return pods
