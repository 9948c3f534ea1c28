"""kubectl, helm and the node, for whatever runs inside the sandbox."""

import base64
import json
import os
import re
import subprocess

from hyperpod_graceful.webhook import certificates
from tools import images
from tools.toolchain import ROOT
from tools.waiting import until

RELEASE = SYSTEM = "hyperpod-graceful"
CHART = str(ROOT / "charts/hyperpod-graceful")
CRD = str(ROOT / "tools/stand_in/crd.yaml")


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
    on_node(
        "ctr",
        "-n",
        "k8s.io",
        "tasks",
        "kill",
        "--all",
        "--signal",
        name,
        status["containerID"].split("//")[1],
    )


def install_crd():
    kubectl("apply", "-f", CRD)
    kubectl("wait", "--for=condition=Established", "-f", CRD)


def install_chart(*settings, wait=True):
    """Installs or upgrades to the defaults, our test image and these `--set` values."""
    repository, tag = images.OURS.split(":")
    values = [f"--set={value}" for value in (f"image.repository={repository}", f"image.tag={tag}", *settings)]
    run("helm", "upgrade", "--install", RELEASE, CHART, "-n", SYSTEM, "--create-namespace", *values)
    if wait:
        await_rollout()


def await_rollout():
    kubectl("-n", SYSTEM, "rollout", "status", f"deployment/{RELEASE}", "--timeout=120s")
    settle_operator(get("-n", SYSTEM, "deployment", RELEASE)["spec"]["replicas"])


def operator_pods():
    return get("-n", SYSTEM, "pods", "-l", "app.kubernetes.io/name=hyperpod-graceful")["items"]


def operator_containers():
    """The status of each replica's container."""
    return [pod["status"]["containerStatuses"][0] for pod in operator_pods()]


def settle_operator(replicas=2):
    """Waits until the old pods have gone and the new ones are ready."""

    def settled():
        pods = operator_pods()
        ready = [pod for pod in pods if any(s["ready"] for s in pod["status"].get("containerStatuses", []))]
        return len(pods) == len(ready) == replicas and not any(
            "deletionTimestamp" in p["metadata"] for p in pods
        )

    until(settled, f"{replicas} replicas of the operator", 120, 0.5)


def operator_metric(series):
    """Its value in each replica."""
    paths = [
        f"/api/v1/namespaces/{SYSTEM}/pods/{p['metadata']['name']}:9090/proxy/metrics"
        for p in operator_pods()
    ]
    pages = [kubectl("get", "--raw", path) for path in paths]
    return [
        float(re.search(rf"^hyperpod_graceful_{re.escape(series)} (.*)", page, re.M)[1]) for page in pages
    ]


def trusted_certificates():
    client = get("mutatingwebhookconfiguration", RELEASE)["webhooks"][0]["clientConfig"]
    return certificates.parse(base64.b64decode(client["caBundle"]))
