"""What `doctor` concludes from answers that the test cluster does not give."""

from types import SimpleNamespace

import pytest

from hyperpod_graceful.cluster.kube import ApiError
from hyperpod_graceful.doctor import installation, real_pod
from hyperpod_graceful.doctor.dry_run import DryRun, judge_sidecar
from hyperpod_graceful.injection.pod import inject
from hyperpod_graceful.injection.trial import trial_pod
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.gpus import GPU
from hyperpod_graceful.model.names import QUEUE_LABEL
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec


def injected(pod):
    return inject(pod, Settings(enabled=True), SidecarSpec("ours:1", pull_secrets=("registry",))).pod


def api_server(namespace, answer=injected):
    return SimpleNamespace(
        namespace=namespace,
        find=lambda _: None,
        get=lambda _: {"items": []},
        send=lambda _, __, body, *___, **____: answer(body),
    )


def test_a_missing_report_crd_is_a_warning():
    result = installation.report_crd(SimpleNamespace(find=lambda _: None))
    assert (result.status, "JobReport CRD is not installed" in result.detail) == ("warn", True)


def test_a_governed_namespace_gets_its_queue():
    dry_run = DryRun(api_server("hyperpod-ns-a"))
    assert (dry_run.injection().status, dry_run.sidecar().status) == ("ok", "ok")
    assert dry_run.admitted["metadata"]["labels"][QUEUE_LABEL] == "hyperpod-ns-a-localqueue"


def test_a_user_who_may_create_nothing_is_told_that_nothing_was_tried():
    def refuse(_):
        raise ApiError(403, "forbidden")

    result = DryRun(api_server("team", refuse)).injection()
    assert (result.status, "neither a trial pod" in result.detail) == ("skip", True)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"restartPolicy": None}, "never start"), ({"resources": {"limits": {GPU: "8"}}}, f"given {GPU}")],
)
def test_a_sidecar_that_nothing_repaired_is_a_failure(change, words):
    pod = injected(trial_pod(HYPERPOD))
    pod["spec"]["initContainers"][0].update(change)
    result = judge_sidecar(pod)
    assert (result.status, words in result.detail) == ("fail", True)


def test_the_real_pod_belongs_to_no_job_and_pulls_as_a_jobs_pod_would():
    pod = real_pod.build_pod(trial_pod(HYPERPOD), injected(trial_pod(HYPERPOD)), "arm64", 10)
    assert HYPERPOD.pod_label not in pod["metadata"]["labels"]
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/arch": "arm64"}
    assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (
            {"waiting": {"reason": "ErrImagePull", "message": "no match for platform"}},
            "no match for platform",
        ),
        ({"terminated": {"exitCode": 255, "reason": "Error"}}, "exited with code 255"),
        ({"terminated": {"exitCode": 0}}, None),
        ({"waiting": {"reason": "PodInitializing"}}, None),
    ],
)
def test_the_real_pods_failure_is_named(state, words):
    found = real_pod.failure({"status": {"initContainerStatuses": [{"name": "ours", "state": state}]}})
    assert words in found if words else found is None
