"""The operator's configuration, which the chart passes as JSON in one variable."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hyperpod_graceful.model import settings, values
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import KIND_NAMES, PREFIX, Json, meets
from hyperpod_graceful.model.sidecar import SidecarSpec

VARIABLE = "HYPERPOD_GRACEFUL_CONFIG"
WEBHOOK_PORT = 9443
METRICS_PORT = 9090


@dataclass(frozen=True)
class Config:
    namespace: str
    name: str  # The Service and the webhook configuration both have it.
    sidecar: SidecarSpec
    defaults: settings.Settings = field(default_factory=settings.Settings)
    injecting: bool = True
    namespace_selector: Json = field(default_factory=dict)
    read_seconds: float = 1.5  # A read of the API server must fit in the webhook's timeout.
    certificate_secret: str = ""
    certificate_lifetime: float | None = None  # None: cert-manager renews it
    store_reports: bool = True
    report_retention: float = 168 * 3600  # after the job's deletion
    reports_per_namespace: int = 500
    log_text: bool = True  # whether reports may hold log lines and exceptions' messages
    node_health: bool = True
    release: bool = False  # whether we may delete a job that asks for it
    kinds: tuple[str, ...] = KIND_NAMES  # those that the chart has switched on

    @property
    def hostname(self) -> str:
        return f"{self.name}.{self.namespace}.svc"

    @property
    def webhook_path(self) -> str:
        return f"/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/{self.name}"

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Whether the API server sends us the pods of a namespace with these labels."""
        selector = self.namespace_selector
        if any(labels.get(key) != value for key, value in selector.get("matchLabels", {}).items()):
            return False
        return all(meets(labels, **rule) for rule in selector.get("matchExpressions", []))


def read_config(environ: Mapping[str, str]) -> Config:
    if VARIABLE not in environ:
        raise InputError(f"{VARIABLE} is not set: the operator is meant to be started by its Helm chart")
    raw = json.loads(environ[VARIABLE])
    annotations = {PREFIX + key: value for key, value in raw["defaults"].items() if value != ""}
    if problem := next(settings.problems(annotations), None):
        raise InputError(f"the chart's defaults: {problem.message}")
    defaults, _ = settings.resolve([annotations], settings.Settings())
    return Config(
        namespace=raw["namespace"],
        name=raw["name"],
        sidecar=SidecarSpec(**{**raw["sidecar"], "pull_secrets": tuple(raw["sidecar"]["pull_secrets"])}),
        defaults=replace(defaults, max_drain_timeout=_duration(raw, "maxDrainTimeout")),
        injecting=raw["injecting"],
        namespace_selector=raw["namespaceSelector"],
        read_seconds=raw["timeoutSeconds"] / 2,
        certificate_secret=raw["certificateSecret"],
        certificate_lifetime=None if raw["certManager"] else _duration(raw, "certificateLifetime"),
        store_reports=raw["reports"]["enabled"],
        report_retention=_duration(raw["reports"], "retention"),
        reports_per_namespace=raw["reports"]["maxPerNamespace"],
        log_text=raw["reports"]["logText"],
        node_health=raw["nodeHealth"],
        release=raw["release"],
        kinds=tuple(name for name in KIND_NAMES if name in raw["kinds"]),
    )


def _duration(raw: Json, key: str) -> float:
    try:
        return values.duration(str(raw[key]))
    except ValueError as error:
        raise InputError(f"the chart's {key}: {values.quoted(raw[key])}: {error}") from None
