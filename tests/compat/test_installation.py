"""Each release's values, certificates, metrics and Event reasons still hold."""

import json
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hyperpod_graceful.model.endings import OUTCOMES, UNKNOWN
from hyperpod_graceful.webhook import certificates
from tests.support.released import assert_keeps, each_release_with
from tools import released
from tools.toolchain import ROOT

CHART = ROOT / "charts/hyperpod-graceful"


def render(chart, *options):
    helm = [Path(sys.executable).with_name("helm"), "template", "hyperpod-graceful", chart, "--skip-tests"]
    helm += ["--namespace=hyperpod-graceful", "--kube-version=1.34.0", *options]
    done = subprocess.run(helm, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return [document for document in yaml.safe_load_all(done.stdout) if document]


def promised(value):
    """Without what a release may change: its version, its wording, and the queries of alerts and panels."""
    if isinstance(value, list):
        return [promised(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "alert" in value:
        return {"alert": value["alert"]}
    if value.get("name") == "HYPERPOD_GRACEFUL_CONFIG":
        return json.loads(value["value"])
    if "hyperpod-graceful.json" in value:
        return {"dashboard": json.loads(value["hyperpod-graceful.json"])["uid"]}
    free = ("app.kubernetes.io/version", "description")
    return {key: promised(item) for key, item in value.items() if key not in free}


def test_a_values_file_for_the_release_has_every_effect_that_it_had(release):
    today = render(CHART, "--values", release.files / "values-changed.yaml")
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in today}
    for then in release.documents("values-changed.rendered.yaml"):
        if not then["kind"].endswith("Role"):  # which rights the operator needs is its own affair
            kind, name = then["kind"], then["metadata"]["name"]
            assert_keeps(promised(by_name[kind, name]), promised(then), f"{kind}/{name}")


@pytest.mark.parametrize("changed", [False, True])
def test_reuse_values_which_hides_every_new_default_gives_the_same_installation(release, tmp_path, changed):
    options = ("--values", release.files / "values-changed.yaml") if changed else ()
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(release.files / "values.yaml", chart)
    assert render(chart, *options) == render(CHART, *options)


def test_the_releases_certificates_are_kept_with_their_keys(release):
    release.require_history()
    (module,) = released.source(release.version).glob("operator/**/certificates.py")
    then = runpy.run_path(str(module))
    host, now, year = "hyperpod-graceful.hyperpod-graceful.svc", time.time(), 365 * 86400
    issued = [then["issue"](host, now - age, year) for age in (year * 0.7, 60)]
    kept = certificates.renewed(certificates.parse(b"".join(c.pem + c.key for c in issued)), host, now, year)
    assert [(each.pem, each.key) for each in kept] == [(each.pem, each.key) for each in issued]


def test_every_metric_is_still_offered_with_its_type(release):
    """tests/upgrade compares their labels too, on a running operator's page."""

    def families(page):
        found = text_string_to_metric_families(page)
        return {(family.name, family.type) for family in found if not family.name.endswith("_created")}

    script = "import hyperpod_graceful.operate, prometheus_client as p; print(p.generate_latest().decode())"
    page = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True, check=True).stdout
    assert families(release.text("metrics.txt")) - families(page) == set()


def test_every_event_reason_is_still_in_the_code_and_the_manual(release):
    code = "".join(path.read_text() for path in (ROOT / "operator").rglob("*.py"))
    endings = ["Pod" + outcome.title().replace("-", "") for outcome in (*OUTCOMES, UNKNOWN)]
    manual = (ROOT / "docs/reference/events.md").read_text()
    for reason in release.text("event-reasons.txt").split():
        assert f'"{reason}"' in code or reason in endings, reason
        assert f"`{reason}`" in manual, reason


def pruned(value, schema):
    """What the API server keeps of an object: it prunes the fields that the CRD does not know."""
    if isinstance(value, list):
        return [pruned(item, schema["items"]) for item in value]
    if not isinstance(value, dict) or schema.get("x-kubernetes-preserve-unknown-fields"):
        return value
    others = schema.get("additionalProperties")
    known = {**dict.fromkeys(value if others else (), others), **schema.get("properties", {})}
    return {key: pruned(item, known[key]) for key, item in value.items() if key in known}


@each_release_with("job-reports.json")
def test_the_crd_still_serves_every_field_of_the_releases_reports(release):
    (crd,) = [each for each in render(CHART) if each["kind"] == "CustomResourceDefinition"]
    served = {f"{crd['spec']['group']}/{v['name']}": v for v in crd["spec"]["versions"] if v["served"]}
    for report in release.data("job-reports.json"):
        schema = served[report["apiVersion"]]["schema"]["openAPIV3Schema"]["properties"]
        for part in ("spec", "status"):
            assert pruned(report[part], schema[part]) == report[part]
