"""`doctor`: proves that an installation injects, or says what to do."""

import argparse
import base64
import re
import time
from collections.abc import Callable

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.injection.trial import trial_pod
from hyperpod_graceful.model.names import JOB_API_VERSION, JOB_KIND, JOB_PLURAL, NAME, Json
from hyperpod_graceful.webhook import certificates

_OLDEST = (1, 29)  # the first with native sidecars on by default
_CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


class CheckFailed(Exception):
    """What is wrong, and what to do."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(f"{what}\n      Fix: {remedy}")


def main(args: argparse.Namespace) -> int:
    kube = Kube.from_kubeconfig(args.context, args.namespace)
    checks: dict[str, Callable[[Kube], str]] = {
        "Kubernetes": _version,
        "CRD": _crd,
        "webhook": _replicas,
        "certificate": _certificate,
        "injection": _injection,
    }
    healthy = True
    for name, check in checks.items():
        try:
            print(f"ok    {name}: {check(kube)}")
        except CheckFailed as error:
            healthy = False
            print(f"FAIL  {name}: {error}")
        except ApiError as error:
            if error.status == 403:  # users often may not read this, and the dry run proves enough
                print(f"skip  {name}: you may not read this ({error})")
                continue
            remedy = "check that `kubectl get pods` works in this context"
            print(f"FAIL  {name}: {CheckFailed(str(error), remedy)}")
            return 1
    return 0 if healthy else 1


def _version(kube: Kube) -> str:
    version: str = kube.get("/version")["gitVersion"]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise CheckFailed(f"{version} has no native sidecars", "upgrade the cluster to 1.29 or newer")
    return version


def _crd(kube: Kube) -> str:
    resources = (kube.find(f"/apis/{JOB_API_VERSION}") or {}).get("resources", [])
    if not any(resource["name"] == JOB_PLURAL for resource in resources):
        raise CheckFailed(f"{JOB_KIND} is not installed", "install AWS's HyperPod training operator add-on")
    return f"{JOB_KIND} is installed"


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


def _replicas(kube: Kube) -> str:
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
    return f"{len(ready)} replica(s) ready in namespace {service['namespace']}"


def _certificate(kube: Kube) -> str:
    client = _client_config(kube)
    trusted = certificates.parse(base64.b64decode(client.get("caBundle", "")))
    left = max((each.expires for each in trusted), default=0) - time.time()
    if left <= 0:
        logs = f"kubectl -n {client['service']['namespace']} logs deployment/{client['service']['name']}"
        raise CheckFailed(
            "it has expired" if trusted else "none is trusted", f"see `{logs}`, or cert-manager's log"
        )
    return f"trusted for another {left / 86400:.0f} days"


def _injection(kube: Kube) -> str:
    try:
        pod = kube.send("POST", f"/api/v1/namespaces/{kube.namespace}/pods", trial_pod(), 40, dryRun="All")
    except ApiError as error:
        raise CheckFailed(
            f"the dry run was refused: {error}", "name a namespace where you can run jobs, with -n"
        ) from None
    if not is_injected(pod):
        raise CheckFailed(
            f"a dry-run pod in namespace {kube.namespace} was not injected",
            "mend any failure above; check that the chart's namespaceSelector covers this namespace (ours, "
            "kube-system and aws-hyperpod never are), and that the API server can reach the operator "
            "on port 9443",
        )
    return f"a dry-run pod in namespace {kube.namespace} got the sidecar"
