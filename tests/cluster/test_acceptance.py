"""`make acceptance`, against the stand-in. `make test-acceptance` runs this file and shows the reports."""

import os
import re
import subprocess
import sys

import pytest

from hyperpod_graceful.kinds import KINDS
from tools import images
from tools.sandbox import cluster

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def accept(namespace, *options):
    command = [sys.executable, "-m", "tools.acceptance", f"--namespace={namespace.name}", *options]
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE)
    print(done.stdout)
    assert namespace.get(",".join(kind.plural for kind in KINDS.values()))["items"] == []
    return done.returncode, dict(re.findall(r"^\| ([a-z-]+) \| (\w+) ", done.stdout, re.M)), done.stdout


@pytest.fixture
def claim(namespace):
    spec = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    folder = {"path": f"/run/tests/{namespace.name}", "type": "DirectoryOrCreate"}
    volume = {**spec, "capacity": {"storage": "1Gi"}, "hostPath": folder}
    wanted = {**spec, "volumeName": namespace.name, "resources": {"requests": {"storage": "1Gi"}}}
    namespace.create(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": namespace.name},
            "spec": volume,
        },
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": wanted},
    )
    yield "shared"
    cluster.kubectl("delete", "persistentvolume", namespace.name, "--wait=false")


def test_every_check_passes_and_nothing_is_left(namespace, claim):
    options = [f"--image={os.environ['FRAMEWORKS_IMAGE']}", f"--claim={claim}", "--drain-seconds=40"]
    code, verdicts, report = accept(namespace, *options, "--timeout=150")
    assert (code, list(verdicts.values())) == (0, ["pass"] * 9)
    assert "owned by StatefulSet" in report
    assert "the deletion came first" in report
    assert cluster.on_node("ls", "-A", f"/run/tests/{namespace.name}") == ""
    namespace.wait(lambda: all(pod.gone for pod in namespace.seen), "every pod to go")


def test_a_failed_check_shows_its_logs_and_a_skipped_one_says_what_it_needs(namespace):
    only = ["--only=native-sidecar", "--only=preemption", "--node-selector=no-such=node", "--timeout=10"]
    code, verdicts, report = accept(namespace, f"--image={images.TRAINING}", *only)
    assert (code, verdicts) == (1, {"native-sidecar": "FAIL", "preemption": "skipped"})
    assert "### Logs of native-sidecar" in report
    assert "didn't match Pod's node affinity/selector" in report
    assert "it needs CLAIM" in report
