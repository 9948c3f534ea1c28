import pytest

from tests.sagemaker.account import BUCKET

pytestmark = [
    pytest.mark.timeout(1200),  # the first run installs the SDKs
    pytest.mark.parametrize("sdk", ["sagemaker-2.247.1", "sagemaker-2.257.7"]),
]

EXAMPLE = "checkpoint_instance_groups.py"


def test_without_the_cure_fit_raises_a_type_error_and_starts_no_job(account, sdk):
    result = account.run_example(sdk, EXAMPLE, "--without-cure")

    assert result.returncode == 1
    assert "self.instance_count > 1" in result.stderr
    assert "TypeError: '>' not supported between instances of 'NoneType' and 'int'" in result.stderr
    assert account.request("CreateTrainingJob") is None


def test_with_the_cure_the_request_has_both_the_groups_and_the_checkpoints(account, sdk):
    result = account.run_example(sdk, EXAMPLE)
    assert result.returncode == 0, result.stderr

    request = account.request("CreateTrainingJob")
    assert request["ResourceConfig"]["InstanceGroups"] == [
        {"InstanceGroupName": "loaders", "InstanceType": "ml.c5.xlarge", "InstanceCount": 1},
        {"InstanceGroupName": "trainers", "InstanceType": "ml.g4dn.xlarge", "InstanceCount": 1},
    ]
    assert not {"InstanceCount", "InstanceType"} & request["ResourceConfig"].keys()
    assert request["CheckpointConfig"] == {
        "S3Uri": f"s3://{BUCKET}/instance-groups/checkpoints",
        "LocalPath": "/opt/ml/checkpoints",
    }
    assert "DebugHookConfig" not in request
