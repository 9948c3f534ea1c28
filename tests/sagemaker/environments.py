"""The pinned SDKs and the container's toolkit, each installed into .tools/ on first use."""

from pathlib import Path

from tools.toolchain import Environment, prefix

NOT_INSTALLED = "tests/sagemaker/not-installed.txt"

PINS = {
    "sagemaker-train-1.5.0": ("sagemaker-train==1.5.0", "sagemaker-core==2.5.0"),
    # The last release that drops checkpoint settings.
    "sagemaker-train-1.26.0": ("sagemaker-train==1.26.0", "sagemaker-core==2.26.0"),
    "sagemaker-train-1.27.0": ("sagemaker-train==1.27.0", "sagemaker-core==2.27.0"),
    "sagemaker-2.247.1": ("sagemaker==2.247.1", "sagemaker-core==1.0.78"),
    "sagemaker-2.257.7": ("sagemaker==2.257.7", "sagemaker-core==1.0.78"),
    "sagemaker-toolkit-2.9.0": ("sagemaker-pytorch-training==2.9.0", "sagemaker-training==4.8.3"),
    "sagemaker-toolkit-3.0.0": ("sagemaker-pytorch-training==3.0.0", "sagemaker-training==5.1.4"),
}


def python_of(name: str) -> Path:
    pip = (*PINS[name], "boto3==1.45.8", "--excludes", NOT_INSTALLED)
    return prefix(name, Environment(("python=3.11",), pip, reads=(NOT_INSTALLED,))) / "bin/python"
