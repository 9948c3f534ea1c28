import base64
import json
import time

import pytest

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.webhook import certificates
from tests.support.jobs import WORKER, agent, bare_pod, job, ours, template
from tests.support.stream import every_pod_injected
from tools.sandbox import cluster
from tools.sandbox.cluster import RELEASE, SYSTEM
from tools.waiting import until

EXPIRY = "certificate_expiry_timestamp_seconds"


@pytest.mark.long
def test_an_image_of_ours_that_cannot_be_pulled_gets_an_event_on_the_job(namespace):
    plain = json.dumps(job(template(agent(WORKER)), replicas=2))
    injected = cluster.run("hyperpod-graceful", "inject", "-", "--image", "localhost:1/absent:1", stdin=plain)
    event = namespace.submit(json.loads(injected.stdout)).event("SidecarImageUnpullable")
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "job")
    assert "localhost:1/absent:1" in event["message"]


@pytest.mark.alone
@pytest.mark.long
def test_defaults_selection_pull_secrets_and_the_off_switch(namespaces, reinstall):
    chosen, other = namespaces(labels={"team": "a"}), namespaces()
    values = (
        "defaults.enabled=true",
        "defaults.drainTimeout=1h",
        "maxDrainTimeout=10m",
        "networkPolicy.enabled=true",
    )
    values += ("namespaceSelector.matchLabels.team=a", "sidecar.imagePullSecrets[0].name=registry")
    reinstall(*values)
    spec = chosen.admit(bare_pod(spec={"imagePullSecrets": [{"name": "mine"}]}))[0]["spec"]
    assert spec["terminationGracePeriodSeconds"] == 605
    assert spec["imagePullSecrets"] == [{"name": "mine"}, {"name": "registry"}]
    assert not is_injected(other.admit(bare_pod())[0])

    reinstall(*values, "injection.enabled=false", wait=False)
    until(
        lambda: not is_injected(chosen.admit(bare_pod(annotations=ours(enabled="true")))[0]), "no injection"
    )


@pytest.mark.alone
@pytest.mark.long
def test_certificates_are_renewed_before_they_expire_with_no_failed_admission(namespace, reinstall):
    with every_pod_injected(namespace):
        reinstall("certificates.lifetime=36s", "webhook.failurePolicy=Fail")
        until(
            lambda: max(cluster.operator_metric(EXPIRY)) < time.time() + 37, "a short certificate", period=1
        )
        first = max(cluster.operator_metric(EXPIRY))
        until(lambda: min(cluster.operator_metric(EXPIRY)) > first, "its successor", period=1)
        assert time.time() < first
        until(
            lambda: all(each.expires != first for each in cluster.trusted_certificates()), "its end", period=1
        )
        cluster.run("helm", "test", "-n", SYSTEM, RELEASE)  # which makes new connections


@pytest.fixture
def cert_manager_kinds():
    def definition(kind):
        version = {"name": "v1", "served": True, "storage": True}
        version["schema"] = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{names['plural']}.cert-manager.io"},
            "spec": {
                "group": "cert-manager.io",
                "scope": "Namespaced",
                "names": names,
                "versions": [version],
            },
        }

    body = {"apiVersion": "v1", "kind": "List", "items": [definition("Issuer"), definition("Certificate")]}
    cluster.kubectl("apply", "-f", "-", body=body)
    cluster.kubectl("wait", "--for=condition=Established", "-f", "-", body=body)


@pytest.mark.alone
@pytest.mark.long
def test_with_cert_manager_the_operator_serves_whatever_is_in_the_secret(
    namespace, cert_manager_kinds, reinstall
):
    """The test plays cert-manager: it writes the Secret and the caBundle."""
    reinstall("certificates.certManager.enabled=true", wait=False)
    asked = cluster.get("-n", SYSTEM, "certificates", RELEASE)["spec"]
    issued = [certificates.issue(asked["dnsNames"][0], time.time(), lifetime) for lifetime in (1000, 2000)]
    for certificate in issued:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": asked["secretName"]}}
        secret["stringData"] = {"tls.crt": certificate.pem.decode(), "tls.key": certificate.key.decode()}
        cluster.kubectl("-n", SYSTEM, "apply", "-f", "-", body=secret)
        cluster.await_rollout()
        until(
            lambda want=certificate.expires: cluster.operator_metric(EXPIRY) == [want] * 2,
            "serving",
            period=1,
        )
    patch = [
        {
            "op": "add",
            "path": "/webhooks/0/clientConfig/caBundle",
            "value": base64.b64encode(issued[1].pem).decode(),
        }
    ]
    cluster.kubectl(
        "patch", "mutatingwebhookconfiguration", RELEASE, "--type=json", "--patch", json.dumps(patch)
    )
    until(lambda: is_injected(namespace.admit(bare_pod(annotations=ours(enabled="true")))[0]), "an injection")
