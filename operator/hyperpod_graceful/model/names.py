"""Names that appear in Kubernetes objects."""

from typing import Any

Json = dict[str, Any]

NAME = "hyperpod-graceful"
PREFIX = f"{NAME}/"
INJECTED_LABEL = f"{PREFIX}injected"
SIDECAR = NAME

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GOVERNED_PREFIX = "hyperpod-ns-"  # of the namespaces of HyperPod's task governance


def label_value(name: str) -> str:
    """A name may be longer than a label's value can be."""
    return name[:63].rstrip(".-")
