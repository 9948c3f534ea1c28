"""Which pods of PyTorchJobs, indexed Jobs, JobSets and TrainJobs are injected, and with what."""

import asyncio
import base64
import json
from dataclasses import replace

import jsonpatch
import pytest

from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import KINDS, job_of
from hyperpod_graceful.kinds.job_set import PART_LABEL
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.jobs import Namespace
from hyperpod_graceful.model.names import KIND_NAMES
from hyperpod_graceful.model.pods import read_pod
from hyperpod_graceful.model.settings import Settings, resolve
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful.webhook.admission import Admission
from hyperpod_graceful_patch import variables
from tests.support.jobs import ours
from tests.support.operator_harness import MemoryKube
from tests.support.other_kinds import job_spec, unscheduled_pod

CONFIG = Config("system", "name", SidecarSpec("ours:1"))
ON = ours(enabled="true")
OTHERS = KIND_NAMES[1:]
TRAINS = {"name": "pods", "template": {"spec": job_spec(["torchrun", "train.py"])}}


def job(kind, annotations=None, spec=None, owner=None, uid=None):
    metadata = {
        "name": "job",
        "namespace": "team",
        "uid": uid or f"{kind}-uid",
        "annotations": annotations or {},
    }
    if owner:
        metadata["ownerReferences"] = [
            {"kind": owner, "name": "job", "uid": f"{owner}-uid", "controller": True}
        ]
    body = KINDS[kind].build_job(metadata, {"containers": [{"name": "trainer", "command": ["torchrun"]}]})
    return {**body, "spec": {**body["spec"], **(spec or {})}}


def family(kind, annotations=None):
    """The job, and the JobSet that runs a TrainJob."""
    return [job(kind, annotations), *([job("JobSet", owner=kind)] if kind == "TrainJob" else [])]


def pod_of(kind, annotations=None, part="pods"):
    """As its controller makes it: a TrainJob's pod is a JobSet's."""
    made_by = KINDS[kind].made_of or kind
    return unscheduled_pod(made_by, annotations, **({PART_LABEL: part} if made_by == "JobSet" else {}))


def review(body, jobs=(), namespace=None, config=CONFIG, cached=(), route="review_pod"):
    async def ask():
        cache = ClusterCache(kube := MemoryKube(), 30)
        cache.namespaces["team"] = Namespace({}, namespace or {})
        for each in jobs:
            kube.put(KINDS[each["kind"]].path("team", "job"), each)
        for each in cached:
            cache.set_job(KINDS[each["kind"]].read_job(each))
        request = {"uid": "u", "namespace": "team", "object": body, "dryRun": True}
        return (await getattr(Admission(config, cache, Events(kube)), route)(request))["response"]

    response = asyncio.run(ask())
    patch = json.loads(base64.b64decode(response["patch"])) if "patch" in response else []
    return jsonpatch.apply_patch(body, patch), response.get("warnings", [])


def env(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def test_settings_can_name_every_kind():
    assert tuple(KINDS) == KIND_NAMES


@pytest.mark.parametrize("kind", OTHERS)
def test_a_pod_gets_our_parent_and_the_uid_of_its_outermost_owner(kind):
    pod, warnings = review(pod_of(kind), family(kind, ours(enabled="true", checkpoint="auto")))
    wanted = {variables.PARENT: "always", variables.LINK_PORT: "17071"}
    wanted |= dict.fromkeys((variables.RUN_ID, variables.JOB, variables.LINK_SECRET), f"{kind}-uid")
    assert (env(pod).items() >= wanted.items(), warnings, job_of(pod).kind) == (True, [], kind)


@pytest.mark.parametrize("kind", KIND_NAMES)
def test_every_trainer_gets_the_links_port_and_a_secret_that_its_run_id_does_not_give_away(kind):
    found = env(review(pod_of(kind), family(kind, ours(enabled="true", run_id="llama")))[0])
    assert (found[variables.LINK_PORT], found[variables.LINK_SECRET]) == ("17071", f"{kind}-uid")
    assert {variables.STAY_TIMEOUT, variables.TIMED_OUT_EXIT}.isdisjoint(found)


def test_a_link_secret_of_the_users_is_kept():
    pod, own = pod_of("Job"), {"name": variables.LINK_SECRET, "valueFrom": {"secretKeyRef": {"name": "s"}}}
    pod["spec"]["containers"][0]["env"] = [own]
    entries = review(pod, family("Job", ON))[0]["spec"]["containers"][0]["env"]
    assert [each for each in entries if each["name"] == variables.LINK_SECRET] == [own]


def test_stay_timeout_reaches_the_trainer_in_seconds():
    pod, warnings = review(pod_of("Job"), family("Job", ON), ours(stay_timeout="1h30m"))
    assert (env(pod)[variables.STAY_TIMEOUT], warnings) == ("5400", [])


def on_exit(action, operator, *codes):
    rule = {"action": action, "onExitCodes": {"operator": operator, "values": list(codes)}}
    return {"podFailurePolicy": {"rules": [rule]}}


def job_set_spec(rules, **fields):
    return {
        "replicatedJobs": [{"name": "pods", "template": {"spec": job_spec(["torchrun"], **rules)}}],
        **fields,
    }


RESTARTS = {"rules": [{"action": "RestartJobSetAndIgnoreMaxRestarts"}]}


@pytest.mark.parametrize(
    ("jobs", "code"),
    [
        ([job("PyTorchJob", ON, {"pytorchReplicaSpecs": {"Worker": {"restartPolicy": "ExitCode"}}})], "137"),
        ([job("Job", ON, on_exit("Ignore", "In", 137, 143))], "137"),
        ([job("Job", ON, on_exit("FailJob", "NotIn", 137, 143))], "137"),
        ([job("Job", ON, on_exit("Ignore", "In", 124, 137))], None),
        ([job("Job", ON, on_exit("FailJob", "In", 137))], None),
        ([job("Job", ON, on_exit("FailJob", "In", 124))], None),
        ([job("JobSet", ON, job_set_spec(on_exit("Ignore", "In", 137)))], "137"),
        ([job("JobSet", ON, job_set_spec(on_exit("FailJob", "In", 137)))], None),
        ([job("JobSet", ON, job_set_spec(on_exit("FailJob", "In", 137), failurePolicy=RESTARTS))], "137"),
        (
            [job("TrainJob", ON), job("JobSet", {}, job_set_spec(on_exit("Ignore", "In", 137)), "TrainJob")],
            "137",
        ),
    ],
)
def test_a_timed_out_drain_exits_as_stock_where_only_that_is_retried(jobs, code):
    assert env(review(pod_of(jobs[0]["kind"]), jobs)[0]).get(variables.TIMED_OUT_EXIT) == code


PLAIN = {"completionMode": "NonIndexed"}


def plain_pod():
    pod = pod_of("Job")
    pod["metadata"]["labels"] = {KINDS["Job"].pod_label: "job"}
    return pod


def test_a_plain_job_of_one_pod_is_injected_and_checked():
    body = job("Job", ON, PLAIN | {"backoffLimit": 0})
    assert env(review(plain_pod(), [body])[0])[variables.RUN_ID] == "Job-uid"
    assert "eviction-fails-job" in review(body, route="review_job")[1][0]


@pytest.mark.parametrize("jobs", [[job("Job", spec=PLAIN)], []], ids=["read", "unread"])
def test_a_namespaces_switch_does_not_reach_a_plain_job_that_has_no_annotation_of_ours(jobs):
    assert review(plain_pod(), jobs, ON | ours(kinds="all")) == (plain_pod(), [])


@pytest.mark.parametrize("size", [{"completions": 3}, {"completions": None, "parallelism": 2}])
def test_a_plain_job_of_several_pods_is_left_alone_and_told_why(size):
    body = job("Job", ON, PLAIN | size)
    assert not is_injected(review(plain_pod(), [body])[0])
    (warning,) = review(body, route="review_job")[1]
    assert "completionMode: Indexed" in warning


@pytest.mark.parametrize(
    ("body", "restarted"),
    [
        (job("PyTorchJob", ON), True),
        (job("PyTorchJob", ON, {"runPolicy": {"backoffLimit": 2}}), False),
        (job("Job", ON), True),
        (job("Job", ON, {"template": {"spec": {"restartPolicy": "OnFailure"}}}), False),
    ],
)
def test_a_repair_restarts_the_sidecar_only_where_that_spends_no_retry(body, restarted):
    pod = review(pod_of(body["kind"]), [body])[0]
    del pod["spec"]["initContainers"][0]["restartPolicy"]
    repaired, (warning,) = review(pod, cached=[body], route="repair_pod")
    sidecar = repaired["spec"]["initContainers"][-1]
    assert ("restartPolicy" in sidecar, "backoffLimit" in warning) == (restarted, not restarted)
    assert "lifecycle" not in sidecar


@pytest.mark.parametrize("kind", OTHERS)
def test_a_namespaces_or_the_charts_switch_needs_the_kind_listed(kind):
    def injected(namespace=None, **defaults):
        config = replace(CONFIG, defaults=Settings(**defaults))
        return is_injected(review(pod_of(kind), family(kind), namespace, config)[0])

    others = ",".join(set(OTHERS) - {kind})
    assert not any([injected(ON), injected(enabled=True), injected(ON | ours(kinds=others))])
    assert all(
        [
            injected(ON | ours(kinds=kind)),
            injected(ON, kinds=(kind,)),
            injected(ours(kinds="all"), enabled=True),
        ]
    )


@pytest.mark.parametrize("kind", OTHERS)
def test_a_kind_that_the_chart_has_switched_off_is_left_alone(kind):
    config = replace(CONFIG, kinds=tuple(set(KIND_NAMES) - {kind}))
    assert not is_injected(review(pod_of(kind, ON), family(kind, ON), config=config)[0])


def test_a_bad_list_of_kinds_gets_the_good_ones():
    settings, (warning,) = resolve([ours(kinds="PyTorchJob, TFJob")], Settings())
    assert settings.kinds == ("HyperPodPyTorchJob",)
    assert warning.endswith(", ".join(KIND_NAMES))


@pytest.mark.parametrize("text", ["Job,JobSet", "jobs.batch jobsets", '["JobSet", "job"]', " job;\njobset, "])
def test_kinds_are_read_as_people_list_them(text):
    assert resolve([ours(kinds=text)], Settings())[0].kinds == ("HyperPodPyTorchJob", "JobSet", "Job")


@pytest.mark.parametrize("nearest", range(5))
def test_the_nearest_layer_of_a_train_job_wins(nearest):
    pod, child, job_set, train_job, namespace = (
        ours(drain_timeout=str(100 + depth)) if depth >= nearest else {} for depth in range(5)
    )
    part = {**TRAINS, "template": {**TRAINS["template"], "metadata": {"annotations": child}}}
    jobs = [job("TrainJob", ON | train_job), job("JobSet", job_set, {"replicatedJobs": [part]}, "TrainJob")]
    assert env(review(pod_of("TrainJob", pod), jobs, namespace)[0])[variables.DRAIN_TIMEOUT] == str(
        100 + nearest
    )


@pytest.mark.parametrize(("annotations", "injected"), [({}, False), (ON, True)])
def test_a_job_sets_helper_is_left_alone_unless_it_asks(annotations, injected):
    template = {"metadata": {"annotations": annotations}, "spec": job_spec(["etcd"])}
    job_set = job("JobSet", ON, {"replicatedJobs": [{"name": "helper", "template": template}, TRAINS]})
    assert is_injected(review(pod_of("JobSet", part="helper"), [job_set])[0]) == injected
    assert is_injected(review(pod_of("JobSet"), [job_set])[0])


@pytest.mark.parametrize(
    "labels",
    [
        {"batch.kubernetes.io/job-name": "job", "jobset.sigs.k8s.io/jobset-name": "not-indexed"},
        {"training.kubeflow.org/job-name": "job", "training.kubeflow.org/operator-name": "tfjob-controller"},
        {
            **KINDS["Job"].pod_labels("job"),
            **KINDS["JobSet"].pod_labels("set"),
            PART_LABEL: "model-initializer",
        },
    ],
)
def test_other_pods_belong_to_no_job(labels):
    assert job_of({"metadata": {"labels": labels}}) is None


def test_a_job_that_is_submitted_again_is_not_taken_for_the_one_in_the_cache():
    pod, old = pod_of("Job"), job("Job", ON, uid="old")
    pod["metadata"]["ownerReferences"] = [{"kind": "Job", "uid": "Job-uid", "controller": True}]
    assert env(review(pod, [job("Job", ON)], cached=[old])[0])[variables.RUN_ID] == "Job-uid"


def test_only_a_job_that_concerns_us_gets_warnings():
    def warnings(annotations, namespace=None):
        return review(job("Job", {"other": True, **annotations}), namespace=namespace, route="review_job")[1]

    assert warnings({}) == warnings({}, ON) == []
    assert warnings({"hyperpod-graceful/enable": "true"}) and warnings({}, ON | ours(kinds="Job"))


@pytest.mark.parametrize(
    ("kind", "success"),
    [("PyTorchJob", "Succeeded"), ("Job", "Complete"), ("JobSet", "Completed"), ("TrainJob", "Complete")],
)
def test_the_verdict_is_the_controllers(kind, success):
    def verdict(*conditions, **spec):
        status = {"conditions": [{"type": each, "status": "True"} for each in conditions]}
        return KINDS[kind].read_job({**job(kind, spec=spec), "status": status}).verdict

    suspended = verdict(suspend=True, runPolicy={"suspend": True})
    assert [verdict(), verdict(success), verdict("Failed"), suspended] == [
        "pending",
        "completed",
        "failed",
        "suspended",
    ]


@pytest.mark.parametrize(("phase", "left"), [("Running", 1), ("Succeeded", 0), ("Failed", 0)])
def test_a_pod_that_has_ended_is_no_longer_followed(phase, left):
    body = review(pod_of("Job"), family("Job", ON))[0]
    body["metadata"] |= {"namespace": "team", "uid": "pod"}
    cache, owner = ClusterCache(MemoryKube(), 30), KINDS["Job"].read_job(job("Job"))
    cache.set_job(owner)
    cache.set_pod(read_pod({**body, "status": {"phase": phase}}, owner.key))
    assert len(cache.injected_pods(owner)) == left
