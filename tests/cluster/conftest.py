import os

import pytest

from tests.support.namespace import JobNamespace, claim_folder
from tools.sandbox import cluster


@pytest.fixture(autouse=True, scope="session")
def _in_the_sandbox():
    if "SANDBOX" not in os.environ:
        why = os.environ.get("NO_SANDBOX", "cluster tests run inside the sandbox: use `make test-cluster`")
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


@pytest.fixture
def namespaces(tmp_path):
    made = []

    def make(**options):
        made.append(JobNamespace(tmp_path, **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def namespace(namespaces):
    return namespaces()


@pytest.fixture
def reinstall():
    """Changes the chart's values for one test."""
    yield cluster.install_chart
    cluster.install_chart()


@pytest.fixture
def shared_claim(namespace):
    both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    folder = {"path": claim_folder(namespace.name), "type": "DirectoryOrCreate"}
    specs = {
        "PersistentVolume": {"capacity": {"storage": "1Gi"}, "hostPath": folder},
        "PersistentVolumeClaim": {
            "volumeName": namespace.name,
            "resources": {"requests": {"storage": "1Gi"}},
        },
    }
    for kind, spec in specs.items():
        metadata = {"name": namespace.name}
        namespace.create({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": both | spec})
    yield namespace.name
    cluster.kubectl("delete", "persistentvolume", namespace.name, "--wait=false")
