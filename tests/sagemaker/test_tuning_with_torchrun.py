import re

import pytest

from tests.sagemaker.account import BUCKET
from tests.sagemaker.container import GPUS, LEARNING_RATE, start_trial

pytestmark = pytest.mark.timeout(1200)  # the first run installs the SDKs

OLDEST, NEWEST = "sagemaker-train-1.5.0", "sagemaker-train-1.27.0"
SWITCH = "sagemaker_torch_distributed_enabled"

every_pairing = pytest.mark.parametrize(
    ("sdk", "toolkit"),
    [
        (sdk, toolkit)
        for sdk in (OLDEST, NEWEST)
        for toolkit in ("sagemaker-toolkit-2.9.0", "sagemaker-toolkit-3.0.0")
    ],
)


def tune(account, sdk, *flags):
    result = account.run_example(sdk, "tune_with_torchrun.py", *flags)
    assert result.returncode == 0, result.stderr
    return account.request("CreateHyperParameterTuningJob")


@every_pairing
def test_without_the_cure_a_trial_is_one_process_on_four_gpus(account, sdk, toolkit):
    definition = tune(account, sdk, "--without-cure")["TrainingJobDefinition"]
    assert "ContainerEntrypoint" not in definition["AlgorithmSpecification"]
    assert SWITCH not in definition["StaticHyperParameters"]

    trial = start_trial(account, toolkit, definition)
    assert trial.torchrun_arguments is None
    assert [line for line in trial.log if line.startswith("rank ")] == ["rank 0 of 1"]


@every_pairing
def test_with_the_cure_the_toolkit_asks_torchrun_for_a_process_per_gpu(account, sdk, toolkit):
    definition = tune(account, sdk)["TrainingJobDefinition"]
    assert definition["StaticHyperParameters"][SWITCH] == "true"

    trial = start_trial(account, toolkit, definition)
    assert trial.torchrun_arguments == (
        f"--nnodes 1 --nproc_per_node {GPUS} train.py --learning_rate {LEARNING_RATE}"
    )


def test_with_the_cure_several_instances_join_one_torchrun(account):
    definition = tune(account, NEWEST, "--instance-count", "2")["TrainingJobDefinition"]

    trial = start_trial(account, "sagemaker-toolkit-3.0.0", definition)
    assert trial.torchrun_arguments.startswith(
        f"--nnodes 2 --nproc_per_node {GPUS} --master_addr algo-1 --master_port 7777 --node_rank 1 "
    )


def test_the_script_reports_the_metric_that_the_tuner_minimises_and_saves_a_checkpoint(account):
    # Without the cure, since the stand-in for torchrun does not start the script.
    request = tune(account, NEWEST, "--without-cure")
    definition = request["TrainingJobDefinition"]
    (metric,) = definition["AlgorithmSpecification"]["MetricDefinitions"]
    objective = request["HyperParameterTuningJobConfig"]["HyperParameterTuningJobObjective"]
    assert objective["MetricName"] == metric["Name"]

    trial = start_trial(account, "sagemaker-toolkit-3.0.0", definition)
    (loss,) = re.findall(metric["Regex"], "\n".join(trial.log))
    assert 0 < float(loss) < 1
    assert (account.folder / "ml/checkpoints/algo-1.json").exists()


@pytest.mark.parametrize("sdk", [OLDEST, "sagemaker-train-1.26.0"])
def test_before_1_27_the_tuner_drops_the_checkpoint_settings(account, sdk):
    assert "CheckpointConfig" not in tune(account, sdk)["TrainingJobDefinition"]


def test_from_1_27_the_checkpoint_settings_pass_through(account):
    assert tune(account, NEWEST)["TrainingJobDefinition"]["CheckpointConfig"] == {
        "S3Uri": f"s3://{BUCKET}/tune-with-torchrun/checkpoints",
        "LocalPath": "/opt/ml/checkpoints",
    }
