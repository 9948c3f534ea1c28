"""Wheels for installing where no index can be reached: in image builds and in the test cluster."""

import subprocess
import sys
from pathlib import Path

from tools.toolchain import ENVIRONMENTS, ROOT, cached

_PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def project(folder: Path) -> Path:
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(folder)]
    subprocess.run(build, check=True, cwd=ROOT, capture_output=True)
    return next(folder.glob("hyperpod_graceful-*.whl"))


def agent() -> Path:
    wanted = f"hyperpod-elastic-agent=={ENVIRONMENTS['agent'].agent}"

    def build(folder: Path) -> None:
        subprocess.run([*_PIP, "wheel", "--no-deps", "--wheel-dir", str(folder), wanted], check=True)

    return next(cached("agent-wheel", wanted, build).glob("*.whl"))


def dependencies(source: Path = ROOT, name: str = "wheelhouse") -> Path:
    """All that the Dockerfile in `source` installs, and what it builds the project with."""
    requirements = source / "requirements.txt"

    def download(folder: Path) -> None:
        pins = ["-r", str(requirements), "-c", str(source / "requirements-dev.txt")]
        subprocess.run([*_PIP, "download", "--dest", str(folder), *pins, "hatchling"], check=True)

    return cached(name, requirements.read_text(), download)
