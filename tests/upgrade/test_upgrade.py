"""`make test-upgrade`: a release runs in the sandbox, and is upgraded under running jobs."""

import contextlib
import json
import os
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import KINDS
from tests.support.jobs import TOGETHER, agent, job, ours, template
from tests.support.namespace import JobNamespace
from tests.support.other_kinds import RunningJob, indexed_job, unscheduled_pod
from tests.support.released import RELEASES, assert_keeps
from tests.support.reports import report_when
from tools import images
from tools.sandbox import cluster

pytestmark = [
    pytest.mark.skipif("SANDBOX" not in os.environ, reason="use `make test-upgrade`"),
    pytest.mark.timeout(600),
]

VERSION = os.environ.get("RELEASED_VERSION", "0.2.0")
RELEASE, OLD_IMAGE = RELEASES[VERSION], images.RELEASED[VERSION]
has_reports = pytest.mark.skipif(VERSION == "0.1.0", reason="this release wrote no reports")


def sidecar_image(pod):
    return pod.body["spec"]["initContainers"][0]["image"]


def cli(namespace, *words):
    return json.loads(cluster.run("hyperpod-graceful", *words, "-n", namespace.name, "-o", "json").stdout)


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
    """Two namespaces, each with a two-pod job that began under the release, and the certificates then."""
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
        for _ in range(2):
            namespaces.append(
                stack.enter_context(contextlib.closing(JobNamespace(tmp_path_factory.mktemp("logs"))))
            )
            namespaces[-1].submit(gang)
        for namespace in namespaces:
            pods = namespace.printing("training from step 0", 2)
            assert {sidecar_image(pod) for pod in pods} == {OLD_IMAGE}
        if VERSION != "0.1.0":
            for namespace in namespaces:
                report_when(namespace, lambda report: report.attempts, "the release's report")
        before = stored_certificates(), cluster.trusted_certificates()
        cluster.helm_upgrade(cluster.CHART, images.OURS, "--reuse-values")
        cluster.await_rollout()
        assert {pod["spec"]["containers"][0]["image"] for pod in cluster.operator_pods()} == {images.OURS}
        yield namespaces, before


@pytest.mark.parametrize("node_rank", [0, 1])
def test_all_ranks_save_and_an_old_and_a_new_pod_finish_the_job_together(upgraded, node_rank):
    namespace = upgraded[0][node_rank]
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
    assert sorted(map(sidecar_image, resumed)) == sorted([OLD_IMAGE, images.OURS])
    for pod in resumed:
        pod.ends("completed", 0)
        assert json.loads(pod.terminated()["message"]).keys() >= {"v", "outcome", "exit", "seconds", "rank"}
    namespace.event("PodInterrupted")
    namespace.wait(lambda: len(namespace.events("PodCompleted")) == 2, "both Events", period=0.5)
    assert sorted(row["outcome"] for row in cli(namespace, "status", "job")["pods"]) == [
        "completed",
        "completed",
        "interrupted",
    ]
    report = report_when(namespace, lambda report: report.verdict == "completed", "the verdict")
    assert [attempt.outcome for attempt in report.attempts] == ["interrupted", "completed"]
    assert len(namespace.get("jobreports")["items"]) == 1  # the release's goes on, and none is added


@has_reports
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


@has_reports
def test_doctor_keeps_its_json(upgraded):
    then, today = RELEASE.data("doctor.json"), cli(upgraded[0][0], "doctor")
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
    assert (stored_certificates(), cluster.trusted_certificates()) == upgraded[1]


@pytest.mark.usefixtures("upgraded")
def test_every_series_of_the_release_is_still_served():
    def series(page):
        """A namespace's series exist only once it has had a job, so for those the family's name counts."""
        families = list(text_string_to_metric_families(page))
        samples = (each for family in families for each in family.samples if "namespace" not in each.labels)
        names = {family.name for family in families if not family.name.endswith("_created")}
        return names | {(sample.name, tuple(sorted(sample.labels.items()))) for sample in samples}

    for page in cluster.metrics_pages():
        assert series(RELEASE.text("metrics.txt")) - series(page) == set()


@pytest.mark.usefixtures("upgraded")
def test_a_manifest_that_the_release_injected_runs_with_the_new_image(tmp_path):
    text = RELEASE.text("inject/quickstart.injected.yaml").replace("your-training-image", images.TRAINING)
    with contextlib.closing(JobNamespace(tmp_path)) as namespace:
        namespace.create(yaml.safe_load(text.replace(f"hyperpod-graceful:{VERSION}", images.OURS)))
        pod = namespace.pod()
        assert pod.ends("completed", 0) == "2 of 2 workers finished"
        assert [each["image"] for each in pod.body["spec"]["initContainers"]] == [images.OURS]
        assert "completed" in pod.timeline
