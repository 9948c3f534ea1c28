import os
import re
import subprocess
from dataclasses import fields, is_dataclass, replace
from importlib.metadata import version
from typing import get_args

import pytest
import yaml

from hyperpod_graceful.model.config import Config, read_config
from hyperpod_graceful.model.reports import Report
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec
from tools.plain_install import TARGET, render, template
from tools.toolchain import ROOT

FEATURES = [
    "store_reports",
    "report_retention",
    "reports_per_namespace",
    "log_text",
    "node_health",
    "release",
]
EXTRAS = ["metrics.serviceMonitor", "metrics.prometheusRule", "networkPolicy", "certificates.certManager"]
EVERYTHING = [f"--set={name}.enabled=true" for name in EXTRAS]


def rendered(kind, *options):
    done = template(*options)
    assert done.returncode == 0, done.stderr
    return next(each for each in yaml.safe_load_all(done.stdout) if each and each["kind"] == kind)


def config(*options):
    (container,) = rendered("Deployment", *options)["spec"]["template"]["spec"]["containers"]
    return read_config({entry["name"]: entry["value"] for entry in container["env"]})


@pytest.mark.parametrize("options", [[], EVERYTHING])
def test_two_renderings_are_byte_identical(options):
    assert template(*options).stdout == template(*options).stdout != ""


def test_the_plain_install_is_the_charts():
    assert TARGET.read_text() == render(), "run `make manifests`"


def test_the_charts_defaults_are_the_codes():
    assert config().defaults == Settings()
    assert config().sidecar == SidecarSpec(f"hyperpod-graceful:{version('hyperpod-graceful')}")


@pytest.mark.parametrize("given", ["90", "90s", "1m30s", "1.5 min"])
def test_what_the_schema_accepts_the_operator_reads(given):
    read = config(f"--set=defaults.drainTimeout={given},maxDrainTimeout={given}").defaults
    assert (read.drain_timeout, read.max_drain_timeout) == (90, 90)


@pytest.mark.parametrize(
    "value",
    [
        "replica=3",
        "webhook.failurePolicy=ignore",
        "defaults.drainSignal=SIGKILL",
        "maxDrainTimeout=0s",
        "sidecar.port=80",
    ],
)
def test_the_schema_names_a_bad_value(value):
    done = template(f"--set={value}")
    assert done.returncode != 0
    assert re.split("[.=]", value)[-2] in done.stderr


@pytest.mark.parametrize(
    ("kubernetes", "accepted"), [("1.28.9", False), ("1.29.0", True), ("1.31.2-eks-7f9249a", True)]
)
def test_it_needs_native_sidecars(kubernetes, accepted):
    assert (template(f"--kube-version={kubernetes}").returncode == 0) == accepted


def test_the_operator_knows_which_namespaces_the_webhook_selects():
    rule = '--set-json=namespaceSelector={"matchExpressions":[{"key":"off","operator":"DoesNotExist"}]}'
    selects, name = config(rule).selects, "kubernetes.io/metadata.name"
    assert selects({name: "team"})
    assert not any(
        map(selects, [{name: "team", "off": ""}, {name: "aws-hyperpod"}, {name: "hyperpod-graceful"}])
    )


def test_make_deploy_builds_pushes_and_installs_the_image_by_digest(tmp_path):
    """docker and helm only note how they were called: there is no engine or registry to use."""
    digest = "sha256:" + "a" * 64
    for tool in ("docker", "helm"):
        (tmp_path / tool).write_text(
            f'#!/bin/sh\necho {tool} "$@" >>{tmp_path}/calls; echo host:5000/ours@{digest}'
        )
        (tmp_path / tool).chmod(0o755)

    def deploy(*words):
        environ = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(
            ["make", "deploy", *words], cwd=ROOT, env=environ, text=True, capture_output=True
        )

    assert "set IMAGE" in deploy().stderr
    assert deploy("IMAGE=host:5000/ours").returncode == 0
    build, push, _, install = (tmp_path / "calls").read_text().splitlines()
    assert (build.split()[1], push) == ("build", f"docker push host:5000/ours:{version('hyperpod-graceful')}")
    assert config("--set-string", install.split()[-1]).sidecar.image == f"host:5000/ours@{digest}"


@pytest.mark.parametrize(
    ("option", "resource", "verb"),
    [
        ("release.enabled", "hyperpodpytorchjobs", "delete"),
        ("nodeHealth.enabled", "nodes", "watch"),
        ("reports.enabled", "jobreports", "update"),
    ],
)
def test_a_right_is_granted_only_with_its_value(option, resource, verb):
    def granted(value):
        documents = yaml.safe_load_all(template(f"--set={option}={value}").stdout)
        rules = [rule for each in documents if each for rule in each.get("rules", [])]
        return any(resource in rule["resources"] and verb in rule["verbs"] for rule in rules)

    assert (granted("true"), granted("false")) == (True, False)


def test_the_new_values_reach_the_operator():
    read = config()
    assert replace(read, **{name: getattr(Config, name) for name in FEATURES}) == read
    values = "reports.enabled=false,reports.retention=2h,reports.maxPerNamespace=7,reports.logText=false"
    read = config(f"--set={values},nodeHealth.enabled=false,release.enabled=true,defaults.checkpoint=auto")
    assert [getattr(read, name) for name in FEATURES] == [False, 7200, 7, False, False, True]
    assert read.defaults.checkpoint


def test_the_crd_has_every_field_of_a_report():
    """The API server would drop the others without a word."""

    def missing(kind, schema, path):
        kind = next((each for each in get_args(kind) if is_dataclass(each)), kind)
        schema = schema.get("items", schema)
        if is_dataclass(kind) and "additionalProperties" not in schema:
            for field in (each for each in fields(kind) if each.compare):
                key = field.metadata.get("key") or re.sub("_(.)", lambda match: match[1].upper(), field.name)
                known = schema["properties"].get(key)
                yield from missing(field.type, known, f"{path}{key}.") if known else [path + key]

    (version,) = rendered("CustomResourceDefinition")["spec"]["versions"]
    status = version["schema"]["openAPIV3Schema"]["properties"]["status"]
    assert list(missing(Report, status, "")) == ["namespace", "job", "uid", "kind"]  # stored elsewhere
