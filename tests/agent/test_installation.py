import subprocess
import sys

import pytest

from tests.support.agent import WORKER
from tests.support.shapes import SHAPES
from tools import toolchain, wheels


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installation_outside_the_checkout_ends_a_completed_job_cleanly(agent, folder, source):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    python = folder / "venv/bin/python"
    if source == "wheel":
        install = ["uv", "pip", "install", "--python", python, wheels.project(folder)]
    else:  # the wheel's case shows that the dependencies resolve, and pip is slow with them
        install = ["pip", "--python", python, "install", "--no-deps", f"git+{toolchain.ROOT.as_uri()}"]
    subprocess.run([sys.executable, "-m", *install], check=True)

    cli = folder / "venv/bin/kubectl-hyperpod_graceful"
    job = agent(WORKER, "--finish", cli=str(cli), shape=SHAPES["overwritten-pythonpath"])
    job.start().reaches("completed").terminate().ends("completed", 0)
    assert (folder / "venv/bin/hyperpod-graceful").exists()
