"""`make manifests`: gives the chart the package's version, and renders manifests/install.yaml from it."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tools.toolchain import ROOT

VERSION = version("hyperpod-graceful")  # from pyproject.toml, which is its one source
CHART = ROOT / "charts/hyperpod-graceful"
HELM = str(Path(sys.executable).with_name("helm"))
TARGET = ROOT / "manifests/install.yaml"
_HEADER = f"""\
# The chart with its default values; `make manifests` writes this file.
# Put your image in both places before you apply it:
#   sed 's|hyperpod-graceful:{VERSION}|YOUR_IMAGE|' manifests/install.yaml | kubectl apply -f -
"""
_NAMESPACE = """\
apiVersion: v1
kind: Namespace
metadata:
  name: hyperpod-graceful
"""


def template(*options: str) -> "subprocess.CompletedProcess[str]":
    helm = [HELM, "template", "hyperpod-graceful", str(CHART)]
    helm += ["--namespace=hyperpod-graceful", "--kube-version=1.34.0"]
    return subprocess.run([*helm, *options], text=True, capture_output=True)


def objects(*options: str) -> str:
    done = template("--skip-tests", *options)
    done.check_returncode()
    return _NAMESPACE + done.stdout


def render() -> str:
    return _HEADER + objects()


def versioned_chart() -> str:
    """Chart.yaml with the package's version. Its appVersion is the image's default tag."""
    return re.sub(r"(?m)^(version|appVersion): .*", rf"\1: {VERSION}", (CHART / "Chart.yaml").read_text())


if __name__ == "__main__":
    (CHART / "Chart.yaml").write_text(versioned_chart())
    TARGET.write_text(render())
