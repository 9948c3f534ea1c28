"""A kind of job is one class: this file defines another, and the rest of the operator serves it."""

import asyncio
import json
from dataclasses import replace

import pytest

from hyperpod_graceful.cli.main import main
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.kinds.kind import POD_TEMPLATE, Kind, Template, true_conditions
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.endings import Ending
from hyperpod_graceful.model.fields import field, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.reports import Report, read_report, report_body
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful.webhook.admission import Admission
from tests.support.fake_api import FakeApi
from tests.support.jobs import ours
from tests.support.operator_harness import JOB, MemoryKube, eventually, play


class ToyJob(Kind):
    name, api_version, plural, pod_label = "ToyJob", "example.com/v1", "toyjobs", "toy"
    launcher, installed_by = "torchrun", "the toy operator"
    spec_shape, required_keys = {"pods": POD_TEMPLATE}, ("pods",)

    def templates(self, job):
        return [Template(mapping(job, "spec", "pods"), ("spec", "pods"), 1)]

    def read_state(self, body, job):
        return replace(job, finished="Done" in true_conditions(body))

    def build_job(self, metadata, pod_spec):
        return {"kind": self.name, "metadata": metadata, "spec": {"pods": {"spec": pod_spec}}}

    def check_job(self, job):
        if not field(job, "spec", "retries"):
            yield Finding("no-retries", "warning", ("spec",), "one eviction fails it", "allow retries")


TOY = ToyJob()
POD_SPEC = {"containers": [{"name": "trainer", "command": ["torchrun", "train.py"]}]}
BODY = TOY.build_job({"namespace": "team", "name": "job", "uid": "toy-uid"}, POD_SPEC)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(KINDS, TOY.name, TOY)


def test_check_and_inject_read_it_and_raise_nothing_about_the_agent(tmp_path, capsys):
    (file := tmp_path / "job.json").write_text(json.dumps(BODY))
    assert main(["check", str(file), "-o", "json"]) == 0
    assert [each["code"] for each in json.loads(capsys.readouterr().out)["findings"]] == ["no-retries"]
    assert main(["inject", str(file)]) == 0
    assert is_injected(json.loads(capsys.readouterr().out)["spec"]["pods"])
    file.write_text(json.dumps({**BODY, "spec": {}}))
    assert main(["check", str(file)]) == 2
    assert "spec has no pods" in capsys.readouterr().err


@pytest.mark.parametrize(("label", "injected"), [("toy", True), ("HPJob", False)])
def test_a_pod_gets_the_settings_of_its_own_job_and_not_of_a_namesake(label, injected):
    async def review():
        cache = ClusterCache(kube := MemoryKube(), 30)
        cache.set_job(JOB)
        metadata = {**BODY["metadata"], "annotations": ours(enabled="true")}
        kube.put("/apis/example.com/v1/namespaces/team/toyjobs/job", {**BODY, "metadata": metadata})
        pod = {"metadata": {"labels": {label: "job"}}, "spec": POD_SPEC}
        config = Config("system", "name", SidecarSpec("ours:1"), kinds=tuple(KINDS))
        admission = Admission(config, cache, Events(kube))
        return await admission.review_pod({"uid": "u", "namespace": "team", "object": pod, "dryRun": True})

    assert ("patch" in asyncio.run(review())["response"]) == injected


def test_its_report_and_its_events_name_its_kind():
    async def scenario(start, _):
        harness = start("a", job=TOY.read_job(BODY))
        harness.controller.job_changed(JOB, deleted=False)
        harness.change("a", running=False, endings=(Ending("id", "a", 1, "interrupted", 143),))
        report = await harness.report_when(lambda report: report.endings)
        assert (report.kind, report.uid) == ("ToyJob", "toy-uid")
        subject = (await eventually(lambda: harness.events("PodInterrupted")))[0]["involvedObject"]
        assert (subject["apiVersion"], subject["kind"]) == ("example.com/v1", "ToyJob")

    play(scenario)


def test_a_report_that_names_no_kind_is_a_hyperpod_jobs():
    body = report_body(Report("team", "job", "uid", 0, kind="ToyJob"))
    del body["spec"]["kind"]
    assert read_report(body).job_key == JOB.key


def test_status_asks_for_the_kind_only_when_two_share_the_name(tmp_path, capsys):
    def status(*words, code=0):
        assert main(["--kubeconfig", str(api.kubeconfig), "status", *words]) == code
        return "".join(capsys.readouterr())

    with FakeApi(tmp_path / "kubeconfig") as api:
        api.objects["toyjobs"] = [{**BODY, "status": {"conditions": [{"type": "Done", "status": "True"}]}}]
        assert status("job").startswith("toyjob/job  completed")
        api.objects["hyperpodpytorchjobs"] = [{"metadata": {**BODY["metadata"], "uid": "other"}}]
        assert "hyperpodpytorchjob/job or toyjob/job" in status("job", code=2)
        assert status("toyjob.example.com/job").startswith("toyjob/job  completed")
        assert status("hyperpodpytorchjobs/job").startswith("job  pending")
        assert len(status().splitlines()) == 3
        api.shutdown()
