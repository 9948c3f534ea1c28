import os
import re
import subprocess
from importlib.metadata import version

import pytest
import yaml

from hyperpod_graceful.model.config import read_config
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec
from tools.plain_install import TARGET, render, template
from tools.toolchain import ROOT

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
