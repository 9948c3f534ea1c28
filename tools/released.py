"""The latest release, from git history, for the tests that prove an upgrade from it."""

import subprocess
from pathlib import Path

from tools.toolchain import ROOT, cached

VERSION = "0.1.0"
COMMIT = "e715240"


def available() -> bool:
    """False in a shallow clone, and in a copy of the source that has no history."""
    look = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    try:
        return subprocess.run(look, cwd=ROOT, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def source() -> Path:
    def unpack(folder: Path) -> None:
        if not available():
            raise SystemExit(f"release {VERSION} is commit {COMMIT}, which is missing: fetch the history")
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    return cached("released", COMMIT, unpack)
