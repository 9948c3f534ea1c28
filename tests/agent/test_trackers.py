"""A run that is resumed twice is one run in its tracker, with each step once."""

import json
import re
import subprocess

import pytest

from tests.support.marks import long_except
from tests.support.ranks import FINE_TUNING, SCRIPTS, attempts
from tools import toolchain

pytestmark = pytest.mark.skipif(FINE_TUNING != "fine-tuning", reason="no other environment has the trackers")

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# Each gives the steps of each run's curve. Only a server would join the parts of a run in Weights & Biases.
CURVES = {
    "mlflow": """
import mlflow
runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
found = [mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss") for run in runs]
""",
    "tensorboard": """
from pathlib import Path
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
folders = {file.parent for file in Path().rglob("events.out.*")}
runs = [EventAccumulator(str(each)).Reload() for each in folders]
found = [run.Scalars("loss" if "loss" in run.Tags()["scalars"] else "train/loss") for run in runs]
""",
}


@pytest.fixture
def environ(folder):
    return {**OFFLINE, "MLFLOW_TRACKING_URI": f"file:{folder}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}


@pytest.fixture
def train(fine_tuning_server, folder, environ):
    with attempts(fine_tuning_server, folder, SCRIPTS / "tracked.py") as start:
        yield lambda *words, **more: start(*words, world=1, env=environ, **more)


def preempted_twice(train, *words):
    runs = [train(*words, events={each: "pause"}).drain_at(each) for each in ("step 2", "step 5")]
    runs.append(train(*words).ends(0))
    assert [step for run in runs for step in run.steps] == list(range(1, 9))
    return runs


def curves(tracker, folder, environ):
    python, code = (
        toolchain.prefix(FINE_TUNING) / "bin/python",
        f"{CURVES[tracker]}print([sorted(x.step for x in run) for run in found])",
    )
    output = subprocess.check_output([python, "-c", code], cwd=folder, env=environ, text=True)
    return json.loads(output.splitlines()[-1])


def wandb_ids(folder):
    return [each.stem.removeprefix("run-") for each in folder.rglob("offline-run-*/run-*.wandb")]


@pytest.mark.parametrize("tracker", CURVES)
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_curve_goes_on(train, folder, environ, framework, tracker):
    runs = preempted_twice(train, framework, tracker)
    first = int(framework == "transformers")
    assert curves(tracker, folder, environ) == [list(range(first, first + 8))]
    if framework == "transformers":
        assert re.findall(r"(?:from|and) global step (\d+)", "".join(run.log for run in runs)) == ["2", "5"]


@pytest.mark.parametrize("opener", long_except(["", "script", "chosen"], ""))
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_each_start_has_the_same_id_in_weights_and_biases(train, folder, framework, opener):
    preempted_twice(train, framework, "wandb", opener)
    ids = wandb_ids(folder)
    assert (ids, ids[0] == "chosen") == ([ids[0]] * 3, opener == "chosen")


@pytest.mark.long
def test_a_run_that_the_script_opens_in_mlflow_goes_on_until_it_has_finished(train, folder, environ):
    preempted_twice(train, "transformers", "mlflow", "script")
    assert curves("mlflow", folder, environ) == [list(range(1, 9))]
    train("transformers", "mlflow", "script").ends(0)
    assert len(curves("mlflow", folder, environ)) == 2
