import subprocess
import sys

import pytest

from scripts import toolchain, wheels
from tests.support.agent import WORKER
from tests.support.shapes import SHAPES


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_outside_the_checkout_ends_a_completed_job_cleanly(agent, folder, source):
    wanted = wheels.project(folder) if source == "wheel" else f"git+{toolchain.ROOT.as_uri()}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", wanted], check=True)

    cli = folder / "venv/bin/kubectl-hyperpod_graceful"
    job = agent(WORKER, "--finish", cli=str(cli), shape=SHAPES["overwritten-pythonpath"])
    job.start().reaches("completed").terminate().ends("completed", 0)
    assert (folder / "venv/bin/hyperpod-graceful").exists()
