"""Somebody else's mutating webhook, on loopback, which the API server calls after ours."""

import base64
import copy
import json
import os
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jsonpatch
import pytest

from hyperpod_graceful.webhook import certificates
from tests.support.jobs import bare_pod
from tools.sandbox import cluster


def forget_new_fields(pod):
    """What a webhook does that was built before Kubernetes 1.28, and patches back the pod that it parsed."""
    for container in pod["spec"].get("initContainers", []):
        container.pop("restartPolicy", None)


@contextmanager
def other_webhook(namespace, change, reinvocation="Never"):
    """Calls `change`, which edits a pod in place, for each new pod of the namespace."""
    if "KIND_NODE" in os.environ:
        pytest.skip("kind's API server cannot reach this machine's loopback")
    called = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
            pod = copy.deepcopy(request["object"])
            change(pod)
            patch = base64.b64encode(jsonpatch.make_patch(request["object"], pod).to_string().encode())
            answer = {
                "uid": request["uid"],
                "allowed": True,
                "patchType": "JSONPatch",
                "patch": patch.decode(),
            }
            review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": answer}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body := json.dumps(review).encode())))
            self.end_headers()
            self.wfile.write(body)
            called.set()

        def log_message(self, *_):
            pass

    certificate = certificates.issue("localhost", time.time(), 3600)
    pair = namespace.folder / "other-webhook.pem"
    pair.write_bytes(certificate.pem + certificate.key)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pair)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        webhook = {
            "name": "other.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "reinvocationPolicy": reinvocation,
            "clientConfig": {
                "url": f"https://localhost:{server.server_port}",
                "caBundle": base64.b64encode(certificate.pem).decode(),
            },
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
            ],
        }
        configuration = {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "MutatingWebhookConfiguration",
            "metadata": {"name": f"zz-{namespace.name}"},  # they are called in the order of their names
            "webhooks": [webhook],
        }
        cluster.kubectl("create", "-f", "-", body=configuration)
        try:
            namespace.wait(lambda: namespace.admit(bare_pod(of=None)) and called.is_set(), "the webhook")
            yield
        finally:
            cluster.kubectl("delete", "-f", "-", body=configuration)
            server.shutdown()
