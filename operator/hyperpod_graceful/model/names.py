"""Names that appear in Kubernetes objects."""

from collections.abc import Collection, Mapping
from typing import Any

Json = dict[str, Any]

NAME = "hyperpod-graceful"
PREFIX = f"{NAME}/"
INJECTED_LABEL = f"{PREFIX}injected"
KIND_LABEL = f"{PREFIX}kind"  # on an injected pod whose own labels would name another kind of job
SIDECAR = NAME

# The kinds of job that settings can name. A namespace's `enabled` always means the first.
KIND_NAMES = ("HyperPodPyTorchJob", "PyTorchJob", "TrainJob", "JobSet", "Job")

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GOVERNED_PREFIX = "hyperpod-ns-"  # of the namespaces of HyperPod's task governance


def label_value(name: str) -> str:
    """A name may be longer than a label's value can be."""
    return name[:63].rstrip(".-")


def meets(labels: Mapping[str, str], key: str, operator: str, values: Collection[str] = ()) -> bool:
    """Whether the labels meet one of a selector's `matchExpressions`."""
    found = labels.get(key) in values if operator in ("In", "NotIn") else key in labels
    return found == (operator in ("In", "Exists"))
