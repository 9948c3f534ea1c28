"""What an installation decides about the sidecar."""

from dataclasses import dataclass, field

from hyperpod_graceful.model.names import Json
from hyperpod_graceful_patch.protocol import sidecar_link


def _default_resources() -> Json:
    # Requests equal limits, so a Guaranteed pod stays Guaranteed and any maxLimitRequestRatio is met.
    return {key: {"cpu": "100m", "memory": "64Mi"} for key in ("requests", "limits")}


@dataclass(frozen=True)
class SidecarSpec:
    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    port: int = sidecar_link.DEFAULT_PORT
    resources: Json = field(default_factory=_default_resources)
