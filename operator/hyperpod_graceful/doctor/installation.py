"""The checks of the cluster and of the operator. Most users may not read all that they look at."""

import base64
import re
import time

from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.kinds import DEFAULT_KIND, KINDS
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.model import reports
from hyperpod_graceful.model.check_results import CheckFailed, CheckResult
from hyperpod_graceful.model.names import NAME, Json
from hyperpod_graceful.webhook import certificates

_OLDEST = (1, 29)  # the first with native sidecars on by default
_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


def version(kube: Kube) -> CheckResult:
    text = kube.get("/version")["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", text)[:2])) < _OLDEST:
        raise CheckFailed(f"{text} has no native sidecars", "upgrade the cluster to 1.29 or newer")
    return CheckResult("ok", text)


def installed_kinds(kube: Kube) -> list[Kind]:
    return [
        kind for kind in KINDS.values() if not kind.has_crd or _is_served(kube, kind.api_version, kind.plural)
    ]


def job_crds(kube: Kube) -> CheckResult:
    if not (names := [kind.name for kind in installed_kinds(kube) if kind.has_crd]):
        detail = f"{DEFAULT_KIND.name} is not installed, so only Kubernetes' own Jobs can be protected"
        return CheckResult(
            "warn", detail, f"install {DEFAULT_KIND.installed_by}, or the controller of another kind"
        )
    return CheckResult("ok", f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} installed")


def report_crd(kube: Kube) -> CheckResult:
    if _is_served(kube, reports.API_VERSION, "jobreports"):
        return CheckResult("ok", "JobReport is installed")
    detail = (
        "the JobReport CRD is not installed. Jobs drain and save all the same, but `status` forgets a job "
        "once its pods and Events have gone. The chart installs it with reports.enabled=true"
    )
    return CheckResult("warn", detail)


def _is_served(kube: Kube, api_version: str, plural: str) -> bool:
    resources = (kube.find(f"/apis/{api_version}") or {}).get("resources", [])
    return any(resource["name"] == plural for resource in resources)


def _client_config(kube: Kube) -> Json:
    found = kube.get(_CONFIGURATIONS, labelSelector=f"app.kubernetes.io/name={NAME}")["items"]
    if not found:
        raise CheckFailed("there is no webhook configuration", "install the Helm chart")
    for webhook in found[0].get("webhooks") or []:
        if webhook["name"].startswith("pods."):
            client: Json = webhook["clientConfig"]
            return client
    raise CheckFailed(
        "injection is switched off", "run `helm upgrade --reuse-values --set injection.enabled=true`"
    )


def replicas(kube: Kube) -> CheckResult:
    service = _client_config(kube)["service"]
    path = f"/apis/discovery.k8s.io/v1/namespaces/{service['namespace']}/endpointslices"
    slices = kube.get(path, labelSelector=f"kubernetes.io/service-name={service['name']}")["items"]
    ready = [
        point for each in slices for point in each.get("endpoints") or [] if point["conditions"].get("ready")
    ]
    if not ready:
        raise CheckFailed(
            "no replica of the operator is ready", f"see `kubectl -n {service['namespace']} describe pods`"
        )
    return CheckResult("ok", f"{len(ready)} replica(s) ready in namespace {service['namespace']}")


def certificate(kube: Kube) -> CheckResult:
    client = _client_config(kube)
    trusted = certificates.parse(base64.b64decode(client.get("caBundle", "")))
    left = max((each.expires for each in trusted), default=0) - time.time()
    if left <= 0:
        logs = f"kubectl -n {client['service']['namespace']} logs deployment/{client['service']['name']}"
        raise CheckFailed(
            "it has expired" if trusted else "none is trusted", f"see `{logs}`, or cert-manager's log"
        )
    return CheckResult("ok", f"trusted for another {left / 86400:.0f} days")
