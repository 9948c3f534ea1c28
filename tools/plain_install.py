"""Renders manifests/install.yaml from the chart, for clusters without Helm."""

import subprocess
import sys
from pathlib import Path

from tools.toolchain import ROOT

TARGET = ROOT / "manifests/install.yaml"
_HEADER = """\
# The chart with its default values; `make manifests` writes this file.
# Put your image in both places before you apply it:
#   sed 's|hyperpod-graceful:0.1.0|YOUR_IMAGE|' manifests/install.yaml | kubectl apply -f -
apiVersion: v1
kind: Namespace
metadata:
  name: hyperpod-graceful
"""


def template(*options: str) -> "subprocess.CompletedProcess[str]":
    helm = [str(Path(sys.executable).with_name("helm")), "template", "hyperpod-graceful"]
    helm += [str(ROOT / "charts/hyperpod-graceful"), "--namespace=hyperpod-graceful", "--kube-version=1.34.0"]
    return subprocess.run([*helm, *options], text=True, capture_output=True)


def render() -> str:
    done = template("--skip-tests")
    done.check_returncode()
    return _HEADER + done.stdout


if __name__ == "__main__":
    TARGET.write_text(render())
