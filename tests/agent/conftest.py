import contextlib
import tempfile
from pathlib import Path

import pytest

from tests.support import containers
from tests.support.agent import ENVIRONMENT, Agent
from tests.support.ranks import FINE_TUNING, ForkServer
from tools import toolchain


@pytest.fixture
def folder():
    # Not tmp_path: the agent puts a Unix socket here, and the length of its path is limited.
    with tempfile.TemporaryDirectory() as name:
        # Nested, or a resume would take another test's folder for an earlier start of the same run.
        nested = Path(name, "a/b/c")
        nested.mkdir(parents=True)
        yield nested


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Forks ranks that have the frameworks loaded. All modules share it, since loading takes ten seconds."""
    modules = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "torch._dynamo")
    started = ForkServer(tmp_path_factory.mktemp("server"), *modules, "lightning", "pytorch_lightning")
    with contextlib.closing(started):
        yield started


@pytest.fixture(scope="session")
def fine_tuning_server(tmp_path_factory):
    """The same, with PEFT, TRL, DeepSpeed and the trackers at hand."""
    modules = (
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "torch._dynamo",
        "lightning",
    )
    modules += ("peft", "trl.trainer.dpo_trainer", *["deepspeed"] * (FINE_TUNING == "fine-tuning"))
    started = ForkServer(tmp_path_factory.mktemp("server"), *modules, environment=FINE_TUNING)
    with contextlib.closing(started):
        yield started


@pytest.fixture
def agent(folder):
    started = []

    def launch(*words, **options):
        started.append(Agent(folder, *words, **options))
        return started[-1]

    yield launch
    for each in started:
        each.close()


@pytest.fixture
def network(folder):
    if not containers.available():
        pytest.skip("this machine does not let us make namespaces")
    made = containers.Network(folder)
    yield made
    made.close()
    for each in made.containers:  # pytest shows this for a test that fails, whose cause may be on any node.
        print(f"{each.state.name}, exit {each.exit_code()}:\n{each.log[-3000:]}")


# Each marker's meaning, and the environments in which its tests cannot run.
_NEEDS = {
    "since_1_1": (
        "needs a feature that agent 1.0.0 does not have",
        {name for name, each in toolchain.ENVIRONMENTS.items() if each.agent == "1.0.0"},
    ),
    "unpatched": (
        "starts the stock agent, which torch 2.12 and newer break",
        {"matrix-clashing-torch", "matrix-newest"},
    ),
}


def pytest_configure(config):
    for marker, (meaning, _) in _NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def pytest_collection_modifyitems(config, items):
    for marker, (_, environments) in _NEEDS.items():
        if ENVIRONMENT in environments:
            config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
