"""Starts a training job with instance groups and checkpoints. Needs SageMaker SDK 2 (sagemaker<3).

AWS bills you for one short job on two instances.
"""

import argparse
from pathlib import Path

import boto3
from sagemaker.instance_group import InstanceGroup
from sagemaker.pytorch import PyTorch
from sagemaker.session import Session

# With checkpoints on, fit() tests `instance_count > 1` to decide whether to turn Debugger's hook off.
# Instance groups leave that count None. Turning the hook off ourselves skips the test.
CURE = {"debugger_hook_config": False}


def build_estimator(flags: argparse.Namespace) -> PyTorch:
    return PyTorch(
        sagemaker_session=Session(boto3.Session(region_name=flags.region), default_bucket=flags.bucket),
        role=flags.role,
        base_job_name="instance-groups",
        framework_version="2.5.1",
        py_version="py311",
        source_dir=str(Path(__file__).parent / "code"),
        entry_point="train.py",
        instance_groups=[
            InstanceGroup("loaders", flags.cpu_instance_type, 1),
            InstanceGroup("trainers", flags.gpu_instance_type, 1),
        ],
        checkpoint_s3_uri=f"s3://{flags.bucket}/instance-groups/checkpoints",
        checkpoint_local_path="/opt/ml/checkpoints",
        max_run=3600,
        **({} if flags.without_cure else CURE),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", required=True, help="ARN of the SageMaker execution role")
    parser.add_argument("--bucket", required=True, help="S3 bucket for code, checkpoints and output")
    parser.add_argument("--region", help="default: the region of your AWS profile")
    parser.add_argument("--cpu-instance-type", default="ml.c5.xlarge", help="default: %(default)s")
    parser.add_argument("--gpu-instance-type", default="ml.g4dn.xlarge", help="default: %(default)s (1 GPU)")
    parser.add_argument("--without-cure", action="store_true", help="show the fault: a TypeError")

    estimator = build_estimator(parser.parse_args())
    estimator.fit(wait=False)
    print(f"started training job {estimator.latest_training_job.name}")


if __name__ == "__main__":
    main()
