import subprocess

import pytest

from tests.support.agent import CLI, training_environ

pytestmark = pytest.mark.matrix


def test_the_patch_starts_the_agent_also_where_torch_has_an_option_of_the_same_name(folder):
    def run(*command):
        return subprocess.run(
            command, env=training_environ(folder), text=True, capture_output=True, timeout=120
        )

    version = run("python", "-c", "import importlib.metadata as m; print(m.version('torch'))").stdout
    clashes = tuple(map(int, version.split(".")[:2])) >= (2, 12)
    assert ("conflicting option string" in run("hyperpodrun", "--help").stderr) == clashes
    ours = run(CLI, "run", "--", "hyperpodrun", "--help")
    assert ours.returncode == 0
    assert ours.stdout.count("\n  --shutdown-timeout") == 1
