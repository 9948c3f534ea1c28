"""Names that appear in Kubernetes objects."""

from typing import Any

Json = dict[str, Any]

NAME = "hyperpod-graceful"
PREFIX = f"{NAME}/"
INJECTED_LABEL = f"{PREFIX}injected"
SIDECAR = NAME


def label_value(name: str) -> str:
    """A name may be longer than a label's value can be."""
    return name[:63].rstrip(".-")
