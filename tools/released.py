"""Earlier releases, from git history, for the tests that prove an upgrade from them."""

import subprocess
import sys
from pathlib import Path

from tools.toolchain import ROOT, cached

COMMITS = {"0.1.0": "e715240", "0.2.0": "021f029", "0.3.0": "6632ff6"}

# PYTHONPATH would reach the training processes, so the script sets its own path.
_COMMAND = """\
#!{python}
import runpy, sys
sys.path[:0] = ["{source}/operator", "{source}/sidecar"]
runpy.run_module("hyperpod_graceful", run_name="__main__")
"""


def available(version: str) -> bool:
    """False in a shallow clone, and in a copy of the source that has no history."""
    look = ["git", "cat-file", "-e", f"{COMMITS[version]}^{{commit}}"]
    try:
        return subprocess.run(look, cwd=ROOT, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def source(version: str) -> Path:
    commit = COMMITS[version]

    def unpack(folder: Path) -> None:
        if not available(version):
            raise SystemExit(f"release {version} is commit {commit}, which is missing: fetch the history")
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    return cached(f"released-{version}", commit, unpack)


def command(version: str) -> Path:
    """The release's `hyperpod-graceful`, on today's dependencies."""
    script = _COMMAND.format(python=sys.executable, source=source(version))

    def write(folder: Path) -> None:
        (folder / "hyperpod-graceful").write_text(script)
        (folder / "hyperpod-graceful").chmod(0o755)

    return cached(f"released-{version}-bin", script, write) / "hyperpod-graceful"
