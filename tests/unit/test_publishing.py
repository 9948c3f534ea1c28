"""One version for everything, what a release publishes, and `make deploy` for two architectures."""

import os
import subprocess
import sys
import zipfile

import pytest
import yaml

from tools.plain_install import CHART, HELM, VERSION
from tools.toolchain import ROOT

IMAGE = "example.com/owner/repository"


def dist(folder, *words):
    command = [sys.executable, "-m", "tools.dist", f"--output={folder}", *words]
    return subprocess.run(command, cwd=ROOT, text=True, capture_output=True)


def images_in(text):
    deployments = [each for each in yaml.safe_load_all(text) if each and each["kind"] == "Deployment"]
    return [each["spec"]["template"]["spec"]["containers"][0]["image"] for each in deployments]


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (VERSION, VERSION), "run `make manifests`"


def test_the_published_wheel_chart_and_manifest_name_one_version_and_the_published_image(tmp_path):
    done = dist(tmp_path, f"--image={IMAGE}", f"--tag=v{VERSION}")
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(tmp_path / f"hyperpod_graceful-{VERSION}-py3-none-any.whl") as wheel:
        assert "hyperpod_graceful_patch/launch.sh" in wheel.namelist()
    helm = [HELM, "template", tmp_path / f"hyperpod-graceful-{VERSION}.tgz", "--kube-version=1.34.0"]
    rendered = subprocess.run(helm, text=True, capture_output=True, check=True).stdout
    assert images_in(rendered) == images_in((tmp_path / "install.yaml").read_text()) == [f"{IMAGE}:{VERSION}"]
    notes = (tmp_path / "notes.md").read_text()
    assert f"## {VERSION}\n\n{notes}" in (ROOT / "CHANGELOG.md").read_text()
    assert "\n## " not in notes


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([f"--image={IMAGE}", "--tag=v99.0.0"], "the tag is v99.0.0, but pyproject.toml"),
        (["--image="], "set IMAGE"),
        ([f"--image={IMAGE}:1"], "with no tag"),
        (["--image=example.com/Owner/repository"], "in lower case"),
    ],
)
def test_a_wrong_tag_or_image_builds_nothing(tmp_path, words, cause):
    done = dist(tmp_path, *words)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert cause in done.stderr


def deploy_for_both_architectures(folder, docker):
    """docker and helm are scripts that note how they were called: there is no engine or registry to use."""
    for tool, script in (("docker", docker), ("helm", "")):
        (folder / tool).write_text(f'#!/bin/sh\necho {tool} "$@" >>{folder}/calls\n{script}\n')
        (folder / tool).chmod(0o755)
    command = ["make", "deploy", f"IMAGE={IMAGE}", "PLATFORM=linux/amd64,linux/arm64"]
    environ = {"PATH": f"{folder}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=ROOT, env=environ, text=True, capture_output=True)
    return done, (folder / "calls").read_text().splitlines()


def test_make_deploy_pushes_both_architectures_and_installs_the_digest_of_their_index(tmp_path):
    digest = "sha256:" + "a" * 64
    metadata = f'{{\n  "containerimage.config.digest": "sha256:b",\n  "containerimage.digest": "{digest}"\n}}'
    script = f'until [ "$1" = --metadata-file ]; do shift; done; echo \'{metadata}\' >"$2"'
    done, (build, install) = deploy_for_both_architectures(tmp_path, script)
    assert done.returncode == 0, done.stderr
    assert build.startswith("docker buildx build --push ")
    assert build.endswith(f" --platform linux/amd64,linux/arm64 --tag {IMAGE}:{VERSION} .")
    assert install.endswith(f"image.repository={IMAGE},image.tag={VERSION},image.digest={digest}")


def test_make_deploy_installs_nothing_if_the_builder_cannot_build_both(tmp_path):
    done, calls = deploy_for_both_architectures(tmp_path, "exit 1")
    assert (done.returncode, len(calls)) == (2, 1)
    assert "needs a builder that can emulate" in done.stderr
