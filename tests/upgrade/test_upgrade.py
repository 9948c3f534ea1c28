"""`make test-upgrade`: a release runs in the sandbox, and is upgraded under running jobs."""

import contextlib
import json
import os
import re
from typing import NamedTuple

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import KINDS
from tests.support.jobs import TOGETHER, agent, job, ours, template
from tests.support.namespace import JobNamespace
from tests.support.other_kinds import RunningJob, indexed_job, saved_step, unscheduled_pod
from tests.support.released import RELEASES, assert_keeps
from tests.support.reports import report_when
from tools import images, released
from tools.sandbox import cluster

pytestmark = [
    pytest.mark.skipif("SANDBOX" not in os.environ, reason="use `make test-upgrade`"),
    pytest.mark.timeout(600),
]

VERSION = os.environ.get("RELEASED_VERSION", "0.3.0")
RELEASE, OLD_IMAGE = RELEASES[VERSION], images.RELEASED[VERSION]


class Upgrade(NamedTuple):
    """Three namespaces whose two-pod jobs began under the release, and what the release showed."""

    namespaces: list[JobNamespace]
    certificates: tuple
    doctor: dict
    metrics_page: str


def sidecar_image(pod):
    return pod.body["spec"]["initContainers"][0]["image"]


def cli(namespace, *words, command="hyperpod-graceful"):
    return json.loads(cluster.run(command, *words, "-n", namespace.name, "-o", "json").stdout)


def stored_certificates():
    return cluster.get("-n", cluster.SYSTEM, "secret", f"{cluster.RELEASE}-tls")["data"]


@pytest.fixture(scope="module")
def enabled_namespace(tmp_path_factory):
    with contextlib.closing(
        JobNamespace(tmp_path_factory.mktemp("logs"), annotations=ours(enabled="true"))
    ) as made:
        yield made


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, enabled_namespace):
    gang = job(
        template(agent(TOGETHER)),
        replicas=2,
        annotations=ours(enabled="true", gang="true", drain_timeout="2m"),
        # A released pod needs the operator's notice before /stop, and a loaded machine loses that race.
        labels={"stand-in/sees-deletion": "late"},
        jobMaxRetryCount=1,
    )
    with contextlib.ExitStack() as stack:
        namespaces = []
        for _ in range(3):
            namespaces.append(
                stack.enter_context(contextlib.closing(JobNamespace(tmp_path_factory.mktemp("logs"))))
            )
            namespaces[-1].submit(gang)
        for namespace in namespaces:
            pods = namespace.printing("training from step 0", 2)
            assert {sidecar_image(pod) for pod in pods} == {OLD_IMAGE}
            report_when(namespace, lambda report: report.attempts, "the release's report")
        certificates = stored_certificates(), cluster.trusted_certificates()
        doctor = cli(namespaces[0], "doctor", command=released.command(VERSION))
        upgrade = Upgrade(namespaces, certificates, doctor, cluster.metrics_pages()[0])
        cluster.helm_upgrade(cluster.CHART, images.OURS, "--reuse-values")
        cluster.await_rollout()
        assert {pod["spec"]["containers"][0]["image"] for pod in cluster.operator_pods()} == {images.OURS}
        yield upgrade


@pytest.mark.parametrize("node_rank", [0, 1])
def test_all_ranks_save_and_the_replacement_keeps_the_jobs_release(upgraded, node_rank):
    namespace = upgraded.namespaces[node_rank]
    (evicted,) = namespace.printing(f"rank {node_rank}: training")
    (old,) = set(namespace.seen) - {evicted}
    namespace.touch("hold")
    evicted.evict()
    old.notes("notified").exec("rm", "hold")
    evicted.ends("interrupted", 143)
    saves = [
        re.findall(r"saved step (\d+) after 1 signal", pod.prints("saved step").log) for pod in (evicted, old)
    ]
    assert saves[0] == saves[1] != []

    resumed = namespace.printing(f"training from step {saves[0][0]} ", 2)
    assert list(map(sidecar_image, resumed)) == [OLD_IMAGE] * 2
    for pod in resumed:
        pod.ends("completed", 0)
        assert json.loads(pod.terminated()["message"]).keys() >= {"v", "outcome", "exit", "seconds", "rank"}
    namespace.event("PodInterrupted")
    namespace.wait(lambda: len(namespace.events("PodCompleted")) == 2, "both Events", period=0.5)
    report_when(namespace, lambda report: len(report.endings) == 3, "every ending")
    assert sorted(row["outcome"] for row in cli(namespace, "status", "job")["pods"]) == [
        "completed",
        "completed",
        "interrupted",
    ]
    report = report_when(namespace, lambda report: report.verdict == "completed", "the verdict")
    assert [attempt.outcome for attempt in report.attempts] == ["interrupted", "completed"]
    assert len(namespace.get("jobreports")["items"]) == 1  # the release's goes on, and none is added


def test_a_suspension_moves_a_running_job_to_the_new_release_and_loses_no_step(upgraded):
    namespace = upgraded.namespaces[2]
    old = namespace.pods(2)
    namespace.suspend()
    for pod in old:
        pod.ends("interrupted", 143)
    namespace.suspend(False)
    resumed = namespace.printing(f"training from step {saved_step(old)} ", 2)
    assert {sidecar_image(pod) for pod in resumed} == {images.OURS}
    for pod in resumed:
        pod.ends("completed", 0)


@pytest.mark.usefixtures("upgraded")
def test_the_releases_reports_are_stored_whole_and_read_as_before(tmp_path):
    with contextlib.closing(JobNamespace(tmp_path)) as namespace:
        text = RELEASE.text("job-reports.json")
        old_name = json.loads(text)[0]["metadata"]["namespace"]
        for report in json.loads(text.replace(old_name, namespace.name)):
            del report["metadata"]["resourceVersion"]
            report["metadata"].pop("annotations")  # their times would have it expire
            stored, warnings = namespace.admit(report, "--validate=strict")
            assert (stored["spec"], stored["status"], warnings) == (report["spec"], report["status"], "")
        then = json.loads(RELEASE.text("status-of-reports.json").replace(old_name, namespace.name))
        assert_keeps(cli(namespace, "status", "job"), then["status job"])


def test_doctor_keeps_its_json(upgraded):
    then, today = upgraded.doctor, cli(upgraded.namespaces[0], "doctor")
    assert today["healthy"] and today.keys() >= then.keys()
    for part in ("checks", "settings"):
        assert_keeps(today[part], [{"name": each["name"]} for each in then[part]], part)
        assert all(each.keys() >= then[part][0].keys() for each in today[part])


@pytest.mark.usefixtures("upgraded")
def test_a_namespace_that_was_enabled_gains_no_injected_pod_of_another_kind(enabled_namespace):
    injected = [name for name in KINDS if is_injected(enabled_namespace.admit(unscheduled_pod(name))[0])]
    assert injected == ["HyperPodPyTorchJob"]
    RunningJob(enabled_namespace, indexed_job(annotations={}, command=["true"]))
    assert not any(is_injected(pod.body) for pod in enabled_namespace.pods(2))
    assert is_injected(enabled_namespace.admit(unscheduled_pod("Job", ours(enabled="true")))[0])


def test_the_certificate_is_kept(upgraded):
    assert (stored_certificates(), cluster.trusted_certificates()) == upgraded.certificates


def test_every_series_of_the_release_is_still_served(upgraded):
    def series(page):
        """A namespace's series exist only once it has had a job, so for those the family's name counts."""
        families = list(text_string_to_metric_families(page))
        samples = (each for family in families for each in family.samples if "namespace" not in each.labels)
        names = {family.name for family in families if not family.name.endswith("_created")}
        return names | {(sample.name, tuple(sorted(sample.labels.items()))) for sample in samples}

    for page in cluster.metrics_pages():
        assert series(upgraded.metrics_page) - series(page) == set()


@pytest.mark.usefixtures("upgraded")
def test_a_manifest_that_the_release_injected_runs_with_the_new_image(tmp_path):
    manifest = released.source(VERSION) / "manifests/quickstart.yaml"
    text = cluster.run(released.command(VERSION), "inject", manifest, "--image", images.OURS).stdout
    with contextlib.closing(JobNamespace(tmp_path)) as namespace:
        namespace.create(yaml.safe_load(text.replace("your-training-image", images.TRAINING)))
        pod = namespace.pod()
        assert pod.ends("completed", 0) == "2 of 2 workers finished"
        assert [each["image"] for each in pod.body["spec"]["initContainers"]] == [images.OURS]
        assert "completed" in pod.timeline
