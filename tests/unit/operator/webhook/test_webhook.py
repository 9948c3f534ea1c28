"""The webhook's server on loopback. The API server that it would read from is faked."""

import asyncio
import base64
import io
import json
import threading
from dataclasses import replace

import jsonpatch
import pytest
from aiohttp.test_utils import TestClient, TestServer

from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import job_of
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import SIDECAR
from hyperpod_graceful.model.pods import read_pod
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful.webhook.admission import Admission
from hyperpod_graceful.webhook.server import MOST_BYTES, webhook_app
from tests.support.jobs import bare_pod, ours

CONFIG = Config("system", "name", SidecarSpec("ours:1"))


class Reads:
    def __init__(self, hangs=False):
        self.paths, self.answer = [], threading.Event()
        if not hangs:
            self.answer.set()

    def find(self, path, _timeout):
        self.paths.append(path)
        self.answer.wait(30)
        annotations = ours(enabled="true") if path.endswith("/job") else {}
        return {"metadata": {"name": "job", "namespace": "team", "uid": "1", "annotations": annotations}}


def post(*bodies, path="/pods", kube=None, seconds=30):
    kube = kube or Reads()

    async def send():
        app = webhook_app(Admission(CONFIG, ClusterCache(kube, seconds), Events(kube)), asyncio.Event())
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            responses = await asyncio.gather(*(client.post(path, data=io.BytesIO(body)) for body in bodies))
            return [(response.status, await response.text()) for response in responses]

    return asyncio.run(send())


def review(body, dry_run=True, **options):
    request = {"uid": "u", "namespace": "team", "object": body, "dryRun": dry_run}
    ((status, text),) = post(json.dumps({"request": request}).encode(), **options)
    response = json.loads(text)["response"]
    assert (status, response["uid"], response["allowed"]) == (200, "u", True)
    patch = json.loads(base64.b64decode(response["patch"])) if "patch" in response else []
    return jsonpatch.apply_patch(body, patch), response.get("warnings", [])


def test_a_job_that_the_watch_has_not_seen_is_read():
    pod, warnings = review(bare_pod(spec={"future": None}))
    assert is_injected(pod)
    assert (pod["spec"]["future"], warnings) == (None, [])


def test_the_jobs_uid_is_the_run_id():
    env = review(bare_pod())[0]["spec"]["containers"][0]["env"]
    assert {"name": "HYPERPOD_GRACEFUL_RUN_ID", "value": "1"} in env


def test_ranks_that_save_learn_the_jobs_uid_whatever_their_run_id():
    pod, _ = review(bare_pod(annotations=ours(checkpoint="auto", run_id="run")))
    env = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert (env["HYPERPOD_GRACEFUL_RUN_ID"], env["HYPERPOD_GRACEFUL_JOB"]) == ("run", "1")


@pytest.mark.parametrize(
    ("image", "changes", "expected"),
    [
        ("ours:0", {}, "ours:0"),
        ("ours:0", {"terminating_since": 1.0}, "ours:1"),
        ("ours:0", {"job_uid": "of an earlier job"}, "ours:1"),
        ("mirror/ours:1", {}, "ours:1"),  # Another webhook has rewritten it, and will do so again.
    ],
)
def test_a_replacement_gets_the_release_of_its_jobs_live_pods(monkeypatch, image, changes, expected):
    body = bare_pod(spec={"initContainers": [{"name": SIDECAR, "image": image}]})
    body["metadata"] |= {"name": "older", "namespace": "team", "uid": "p"}
    key, start = job_of(body), ClusterCache.__init__

    def with_pod(cache, *arguments):
        start(cache, *arguments)
        cache.set_job(Job(*key, "1", annotations=ours(enabled="true")))
        cache.set_pod(replace(read_pod(body, key, "1"), **changes))

    monkeypatch.setattr(ClusterCache, "__init__", with_pod)
    assert review(bare_pod())[0]["spec"]["initContainers"][-1]["image"] == expected


def test_a_job_whose_sidecar_cannot_start_is_left_alone(monkeypatch):
    monkeypatch.setattr(ClusterCache, "sidecar_cannot_start", lambda _, uid: {"1": "no such image"}.get(uid))
    pod, (warning,) = review(bare_pod())
    assert pod == bare_pod()
    assert "new pods run as stock" in warning
    assert review(bare_pod(annotations=ours(enabled="false")))[1] == []


@pytest.mark.parametrize("dry_run", [True, False])
def test_only_a_dry_run_gets_its_namespaces_settings_explained(dry_run):
    asking = {"metadata": {"name": "trial", "annotations": ours(explanation="")}, "spec": {}}
    answered, _ = review(asking, path="/jobs", dry_run=dry_run)
    assert (answered != asking) == dry_run


def test_an_error_in_a_repair_admits_the_pod_unchanged():
    pod, (warning,) = review({"spec": {"initContainers": 7}}, path="/repair")
    assert pod == {"spec": {"initContainers": 7}}
    assert "an error of ours" in warning


def test_an_api_server_that_hangs_costs_only_the_layers_that_it_holds():
    kube = Reads(hangs=True)
    pod, warnings = review(bare_pod(annotations=ours(enabled="true")), kube=kube, seconds=0.1)
    kube.answer.set()
    assert is_injected(pod)
    assert "could not read the job's annotations" in warnings[0]


def test_a_pod_of_no_kind_of_job_is_admitted_unchanged():
    assert review({}) == ({}, [])


def test_an_error_of_ours_admits_the_pod_unchanged_with_a_warning():
    broken = {"metadata": {"labels": {"HPJob": "job"}}, "spec": {"containers": []}}
    pod, (warning,) = review(broken)
    assert pod == broken
    assert warning.startswith("hyperpod-graceful: the pod is not injected, because of an error of ours")


def test_a_job_of_any_shape_is_admitted_unchanged():
    assert review({"spec": {"replicaSpecs": 7}}, path="/jobs")[0] == {"spec": {"replicaSpecs": 7}}


@pytest.mark.parametrize("path", ["/pods", "/repair", "/jobs"])
def test_malformed_and_oversized_requests_are_refused_clearly(path):
    bodies = [b"", b"{", b"[]", b"\xff", b'{"request": 1}', b'{"request": {"uid": 1}}', b"[" * 100_000]
    assert set(post(*bodies, path=path)) == {(400, "expected an AdmissionReview in JSON, with request.uid")}
    ((status, text),) = post(bytes(MOST_BYTES + 1), path=path)
    assert status == 413
    assert str(MOST_BYTES) in text
