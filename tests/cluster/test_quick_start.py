"""Runs the commands of the manual's quick start, as they stand on the page."""

import os
import re
import subprocess

import pytest

from tools import images
from tools.sandbox import cluster
from tools.toolchain import ROOT

pytestmark = [pytest.mark.alone, pytest.mark.timeout(600)]


def numbered_steps():
    """The sandbox has no docker or registry, so the test supplies what "Before you start" prepares."""
    page = (ROOT / "docs/start/quick-start.md").read_text()
    return "".join(re.findall(r"^```sh\n(.*?)^```", page[page.index("\n## 1. ") :], re.M | re.S))


def test_the_quick_start_installs_and_its_job_loses_no_step_to_an_eviction(
    namespace, shared_claim, reinstall
):
    cluster.run("helm", "uninstall", cluster.RELEASE, "-n", cluster.SYSTEM, "--wait")
    image, tag = images.OURS.split(":")
    variables = {
        "IMAGE": image,
        "TAG": tag,
        "NAMESPACE": namespace.name,
        "TRAINING_IMAGE": os.environ["FRAMEWORKS_IMAGE"],
        "CLAIM": shared_claim,
    }

    shell = ["timeout", "400", "bash", "-euc", numbered_steps()]
    done = subprocess.run(shell, cwd=ROOT, env=os.environ | variables, text=True, stdout=subprocess.PIPE)
    print(done.stdout)

    assert done.returncode == 0
    saved = int(re.search(r"resuming from step (\d+)", done.stdout)[1])
    assert f"last checkpoint: step {saved}, /data/quick-start/checkpoint-{saved}" in done.stdout
    assert "interrupted" in done.stdout
    assert "not protected" not in done.stdout
    for pod in namespace.pods(3):
        pod.terminated()
    # The agent's log can come between a step's number and its line break.
    steps = sorted(int(step) for pod in namespace.seen for step in re.findall(r"^step (\d+)", pod.log, re.M))
    assert len(steps) >= saved >= 10
    assert steps == list(range(1, len(steps) + 1))
