"""kubectl, helm and the node, for whatever runs inside the sandbox."""

import json
import os
import subprocess

from scripts import images
from scripts.toolchain import ROOT

RELEASE = SYSTEM = "hyperpod-graceful"
CHART = str(ROOT / "charts/hyperpod-graceful")
CRD = str(ROOT / "tests/stand_in/crd.yaml")


def run(*words, stdin=None, check=True):
    done = subprocess.run(list(map(str, words)), input=stdin, text=True, capture_output=True, timeout=240)
    assert not (check and done.returncode), f"{' '.join(map(str, words))}\n{done.stdout}{done.stderr}"
    return done


def kubectl(*words, body=None):
    return run("kubectl", *words, stdin=body and json.dumps(body)).stdout


def get(*words):
    return json.loads(kubectl("get", *words, "-o", "json"))


def on_node(*words):
    return run(
        *(["docker", "exec", os.environ["KIND_NODE"]] if "KIND_NODE" in os.environ else []), *words
    ).stdout


def signal_container(status, name):
    """From outside, since a container's first process cannot be stopped or killed from within."""
    on_node("ctr", "-n", "k8s.io", "tasks", "kill", "--signal", name, status["containerID"].split("//")[1])


def install_crd():
    kubectl("apply", "-f", CRD)
    kubectl("wait", "--for=condition=Established", "-f", CRD)


def install_chart(*settings, wait=True):
    """Installs or upgrades to the defaults, our test image and these `--set` values."""
    repository, tag = images.OURS.split(":")
    values = [f"--set={value}" for value in (f"image.repository={repository}", f"image.tag={tag}", *settings)]
    run("helm", "upgrade", "--install", RELEASE, CHART, "-n", SYSTEM, "--create-namespace", *values)
    if wait:
        kubectl("-n", SYSTEM, "rollout", "status", f"deployment/{RELEASE}", "--timeout=120s")


def operator_pods():
    return get("-n", SYSTEM, "pods", "-l", "app.kubernetes.io/name=hyperpod-graceful")["items"]
