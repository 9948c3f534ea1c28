"""Starts a tuning job whose trials run one process per GPU. Needs SageMaker SDK 3 (sagemaker-train).

AWS bills you for two short trials, one after the other.
"""

import argparse
from pathlib import Path

import boto3
from sagemaker.core import image_uris
from sagemaker.core.helper.session_helper import Session
from sagemaker.core.parameter import ContinuousParameter
from sagemaker.core.training.configs import CheckpointConfig, Compute, SourceCode
from sagemaker.train.distributed import Torchrun
from sagemaker.train.model_trainer import ModelTrainer
from sagemaker.train.tuner import HyperparameterTuner

# Torchrun() works through the container's entrypoint, which a tuning job cannot set. The image's
# own toolkit starts the script instead, and it uses torchrun only when it sees this.
CURE = {"sagemaker_torch_distributed_enabled": "true"}


def build_trainer(flags: argparse.Namespace) -> ModelTrainer:
    session = Session(boto3.Session(region_name=flags.region), default_bucket=flags.bucket)
    image = flags.image or image_uris.retrieve(
        "pytorch",
        session.boto_region_name,
        version="2.5.1",
        py_version="py311",
        instance_type=flags.instance_type,
        image_scope="training",
    )
    return ModelTrainer(
        sagemaker_session=session,
        role=flags.role,
        base_job_name="tune-with-torchrun",
        training_image=image,
        source_code=SourceCode(source_dir=str(Path(__file__).parent / "code"), entry_script="train.py"),
        compute=Compute(instance_type=flags.instance_type, instance_count=flags.instance_count),
        distributed=Torchrun(),
        hyperparameters={} if flags.without_cure else {**CURE},
        # Before sagemaker-train 1.27.0 the tuner drops this without a word.
        checkpoint_config=CheckpointConfig(
            s3_uri=f"s3://{flags.bucket}/tune-with-torchrun/checkpoints", local_path="/opt/ml/checkpoints"
        ),
    )


def build_tuner(trainer: ModelTrainer) -> HyperparameterTuner:
    return HyperparameterTuner(
        model_trainer=trainer,
        base_tuning_job_name="tune-with-torchrun",
        objective_metric_name="loss",
        objective_type="Minimize",
        metric_definitions=[{"Name": "loss", "Regex": "loss=([0-9.]+)"}],
        hyperparameter_ranges={"learning_rate": ContinuousParameter(0.01, 0.2)},
        max_jobs=2,
        max_parallel_jobs=1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--role", required=True, help="ARN of the SageMaker execution role")
    parser.add_argument("--bucket", required=True, help="S3 bucket for code, checkpoints and output")
    parser.add_argument("--region", help="default: the region of your AWS profile")
    parser.add_argument("--image", help="default: AWS's PyTorch 2.5 training image")
    parser.add_argument("--instance-type", default="ml.g4dn.12xlarge", help="default: %(default)s (4 GPUs)")
    parser.add_argument("--instance-count", type=int, default=1, help="instances for each trial")
    parser.add_argument("--without-cure", action="store_true", help="show the fault: one process a host")

    tuner = build_tuner(build_trainer(parser.parse_args()))
    tuner.tune(wait=False)
    print(f"started tuning job {tuner.latest_tuning_job.hyper_parameter_tuning_job_name}")


if __name__ == "__main__":
    main()
