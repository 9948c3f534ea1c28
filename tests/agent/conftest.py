import tempfile
from pathlib import Path

import pytest

from tests.support.agent import ENVIRONMENT, Agent
from tools import toolchain


@pytest.fixture
def folder():
    # Not tmp_path: the agent puts a Unix socket here, and the length of its path is limited.
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def agent(folder):
    started = []

    def launch(*words, **options):
        started.append(Agent(folder, *words, **options))
        return started[-1]

    yield launch
    for each in started:
        each.close()


def pytest_configure(config):
    config.addinivalue_line("markers", "since_1_1: needs a feature that agent 1.0.0 does not have")


def pytest_collection_modifyitems(config, items):
    if toolchain.ENVIRONMENTS[ENVIRONMENT].agent == "1.0.0":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("since_1_1")])
        items[:] = [item for item in items if not item.get_closest_marker("since_1_1")]
