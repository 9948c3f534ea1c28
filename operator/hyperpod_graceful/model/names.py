"""Names that appear in Kubernetes objects."""

from typing import Any

Json = dict[str, Any]

NAME = "hyperpod-graceful"
PREFIX = f"{NAME}/"
INJECTED_LABEL = f"{PREFIX}injected"
SIDECAR = NAME

JOB_GROUP = "sagemaker.amazonaws.com"
JOB_VERSION = "v1"
JOB_API_VERSION = f"{JOB_GROUP}/{JOB_VERSION}"
JOB_KIND = "HyperPodPyTorchJob"
JOB_PLURAL = "hyperpodpytorchjobs"
JOB_LABEL = "HPJob"

GPU = "nvidia.com/gpu"


def job_path(namespace: str, name: str) -> str:
    return f"/apis/{JOB_API_VERSION}/namespaces/{namespace}/{JOB_PLURAL}/{name}"
