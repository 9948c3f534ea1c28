"""The libraries' names that we lean on, against each version that the support matrix claims."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

import hyperpod_graceful_patch
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import rank_link
from tests.support.agent import training_environ
from tests.support.marks import long_except
from tests.support.ranks import OFFLINE, SCRIPTS, ForkServer, attempts, undisturbed
from tools import toolchain

ENVIRONMENTS = [
    name
    for name in toolchain.ENVIRONMENTS
    if name.startswith(("frameworks", "fine-tuning", "deepspeed", "llamafactory", "ms-swift"))
]


@pytest.mark.parametrize("environment", long_except(ENVIRONMENTS, "frameworks", "fine-tuning"))
def test_each_listed_name_exists_and_the_frameworks_are_adapted(folder, environment):
    boot = Path(hyperpod_graceful_patch.__file__).parent / "boot"
    environ = {**training_environ(folder, environment), **OFFLINE, "PYTHONPATH": str(boot)}
    environ |= {variables.CHECKPOINT: "auto", variables.RANK_SOCKET: f"none-{folder}"}
    output = subprocess.check_output(["python", SCRIPTS / "internals_walk.py"], env=environ, text=True)
    found = json.loads(output.splitlines()[-1])
    assert found["missing"] == []
    assert set(found["adapted"].values()) == {True}, found


# Stock does not need the name here, since the script resumes nothing. It goes before we see the module.
WITHOUT_A_NAME = """
import runpy
from hyperpod_graceful_patch.rank import frameworks

adapt = frameworks.adapt

def adapt_without_the_name(framework, module):
    delattr(module.{owner}, {name!r})
    adapt(framework, module)

frameworks.adapt = adapt_without_the_name
runpy.run_path({script!r}, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("framework", "owner", "name"),
    [
        ("transformers", "Trainer", "_load_rng_state"),
        ("lightning", "_CheckpointConnector", "restore_optimizers_and_schedulers"),
    ],
)
def test_without_one_name_training_runs_as_stock_and_a_line_says_so(server, folder, framework, owner, name):
    script, changed = SCRIPTS / f"with_{framework}.py", folder / "changed.py"
    changed.write_text(WITHOUT_A_NAME.format(owner=owner, name=name, script=str(script)))
    with attempts(server, folder, script) as train:
        expected = undisturbed(train, folder, {}, world=1).lines("weights")
    with contextlib.closing(ForkServer(folder)) as unloaded, attempts(unloaded, folder, changed) as train:
        run = train({}, world=1).ends(0)
    assert expected and run.lines("weights") == expected
    (line,) = run.risks
    assert "will not save on preemption" in line and line.endswith(f"has no {owner}.{name}")
    assert (run.sent(rank_link.Loop), list(folder.rglob("hyperpod-graceful*"))) == ([], [])
