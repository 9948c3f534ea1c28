"""PyTorchJobs, JobSets and TrainJobs. The last two run as real indexed Jobs."""

import json
import os
import re

import pytest
import yaml

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful_patch import variables
from tests.support.jobs import ours
from tests.support.namespace import claim_folder
from tests.support.other_kinds import (
    RunningJob,
    assert_resumes,
    job_set,
    pytorch_job,
    saved_step,
    train_job,
    unscheduled_pod,
    variable,
)
from tests.support.reports import report_when, reports
from tools.sandbox import cluster
from tools.toolchain import ROOT

pytestmark = pytest.mark.timeout(900)
long = pytest.mark.long


@pytest.mark.parametrize(
    ("policy", "elastic"),
    [
        pytest.param("OnFailure", False, id="master-OnFailure"),
        pytest.param("ExitCode", False, id="master-ExitCode", marks=long),
        pytest.param("OnFailure", True, id="elastic-OnFailure", marks=long),
        pytest.param("ExitCode", True, id="elastic-ExitCode", marks=long),
    ],
)
def test_the_eviction_of_a_pytorch_jobs_first_pod_does_not_end_it(namespace, policy, elastic):
    job = RunningJob(namespace, pytorch_job(policy, elastic, backoffLimit=1))
    pods = job.training()
    min(pods, key=lambda pod: pod.name).evict().ends("interrupted", 143)  # it hosts the rendezvous
    assert_resumes(job, saved_step(pods))
    assert (job.ends(), len(namespace.seen)) == ("Succeeded", 3)


@long
def test_a_suspended_pytorch_job_drains_although_its_services_go_with_its_pods(namespace):
    job = RunningJob(namespace, pytorch_job())
    pods = job.training()
    job.suspend()
    for pod in pods:
        pod.ends("interrupted", 143)
    job.suspend(False)
    assert_resumes(job, saved_step(pods))


@long
@pytest.mark.parametrize("build", [job_set, train_job])
def test_the_outermost_owner_gives_the_settings_and_the_run_id_and_gets_the_report(namespace, build):
    job = RunningJob(namespace, build())
    pods = job.training()
    (helper,) = set(namespace.pods(3)) - set(pods)
    assert not is_injected(helper.body)
    pods[1].evict().ends("interrupted", 143)
    resumed = assert_resumes(job, saved_step(pods))
    assert {variable(pod, variables.RUN_ID) for pod in (*pods, *resumed)} == {job.body["metadata"]["uid"]}
    report_when(namespace, lambda report: report.verdict == "completed", "the verdict")
    assert [(report.kind, report.job) for report in reports(namespace)] == [(job.kind.name, "job")]
    assert namespace.event("PodInterrupted")["involvedObject"]["kind"] == job.kind.name
    assert namespace.events("InjectionMissed") == []
    listed = json.loads(cluster.run("hyperpod-graceful", "status", "-n", namespace.name, "-o", "json").stdout)
    assert [each["kind"] for each in listed["jobs"]] == [job.kind.name]


def example(name, claim):
    """The shipped manifest with one rank on a CPU in each pod. Its script is read from the volume."""
    text = (ROOT / f"manifests/{name}.yaml").read_text()
    text = re.sub(r'(?i)(nproc_per_node=|procPerNode: "?)8', r"\g<1>1", text)
    for given, ours_here in {
        "your-training-image": os.environ["FRAMEWORKS_IMAGE"],
        "your-shared-volume": claim,
        "nvidia.com/gpu: 8": "memory: 2Gi",
        "/app/": "/data/",
    }.items():
        text = text.replace(given, ours_here)
    cluster.on_node("mkdir", "-p", claim_folder(claim))
    script = (ROOT / "examples/preemption/with_transformers.py").read_text()
    cluster.on_node("sh", "-c", 'printf %s "$1" >"$0/with_transformers.py"', claim_folder(claim), script)
    return list(yaml.safe_load_all(text))


@long
@pytest.mark.parametrize("name", ["job", "pytorch-job", "indexed-job", "job-set", "train-job"])
def test_the_example_loses_no_step_to_an_eviction(namespace, shared_claim, name):
    RunningJob(namespace, example(name, shared_claim))
    (first,) = namespace.printing("step 10\n")
    first.evict().ends("interrupted", 143)
    saved = json.loads(first.terminated()["message"])["checkpoint"]["step"]
    namespace.printing(f"step {saved + 2}\n")
    steps = [int(step) for pod in namespace.seen for step in re.findall(r"^step (\d+)\n", pod.log, re.M)]
    assert sorted(steps) == list(range(1, len(steps) + 1))


def test_a_namespaces_switch_means_only_the_kinds_that_it_lists(namespaces):
    namespace = namespaces(annotations=ours(enabled="true", kinds="pytorchjobs, JobSet"))
    injected = {name for name in KINDS if is_injected(namespace.admit(unscheduled_pod(name))[0])}
    assert injected == {"HyperPodPyTorchJob", "PyTorchJob", "JobSet"}


@long
def test_doctor_tries_each_kind(namespace):
    said = cluster.run("hyperpod-graceful", "doctor", "-n", namespace.name).stdout
    assert f"were injected: {', '.join(KINDS)}\n" in said
