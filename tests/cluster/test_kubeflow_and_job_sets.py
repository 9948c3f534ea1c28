"""PyTorchJobs, JobSets and TrainJobs. The last two run as real indexed Jobs."""

import json

import pytest
import yaml

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful_patch import variables
from tests.support.jobs import ours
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
from tools import images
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


@long
@pytest.mark.parametrize("name", ["pytorch-job", "indexed-job", "job-set", "train-job"])
def test_the_example_passes_check_and_completes(namespace, name):
    path = ROOT / f"manifests/{name}.yaml"
    cluster.run("hyperpod-graceful", "check", path)
    text = path.read_text().replace("your-training-image", images.TRAINING)
    job = RunningJob(namespace, list(yaml.safe_load_all(text)))
    for pod in namespace.printing("counts 2 ranks", 2):
        assert json.loads(pod.finished()["message"])["outcome"] == "completed"
    assert job.cli("wait").returncode == 0


def test_a_namespaces_switch_means_only_the_kinds_that_it_lists(namespaces):
    namespace = namespaces(annotations=ours(enabled="true", kinds="pytorchjobs, JobSet"))
    injected = {name for name in KINDS if is_injected(namespace.admit(unscheduled_pod(name))[0])}
    assert injected == {"HyperPodPyTorchJob", "PyTorchJob", "JobSet"}


@long
def test_doctor_tries_each_kind(namespace):
    said = cluster.run("hyperpod-graceful", "doctor", "-n", namespace.name).stdout
    assert f"were injected: {', '.join(KINDS)}\n" in said
