import os

import pytest

from tests.support.namespace import JobNamespace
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
