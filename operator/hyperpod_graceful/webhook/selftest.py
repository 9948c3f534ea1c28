"""What `helm test` runs: calls each replica's webhook as the API server does, so it creates no pod."""

import base64
import http.client
import json
import os
import socket
import ssl

from hyperpod_graceful.cluster.kube import Kube
from hyperpod_graceful.injection.trial import trial_pod
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.config import WEBHOOK_PORT, read_config
from hyperpod_graceful.model.names import SIDECAR


def main() -> None:
    config = read_config(os.environ)
    bundle = Kube.in_cluster().get(config.webhook_path)["webhooks"][0]["clientConfig"].get("caBundle")
    if not bundle:
        raise SystemExit("the webhook configuration has no caBundle; see the operator's log")
    context = ssl.create_default_context(cadata=base64.b64decode(bundle).decode())
    replicas = socket.getaddrinfo(f"{config.name}-metrics.{config.namespace}", None, type=socket.SOCK_STREAM)
    for address in sorted({str(replica[4][0]) for replica in replicas}):
        connection = http.client.HTTPConnection(config.hostname)
        plain = socket.create_connection((address, WEBHOOK_PORT), timeout=10)
        connection.sock = context.wrap_socket(plain, server_hostname=config.hostname)
        for kind in config.kinds:
            request = {
                "uid": "test",
                "namespace": config.namespace,
                "dryRun": True,
                "object": trial_pod(KINDS[kind]),
            }
            connection.request("POST", "/pods", json.dumps({"request": request}))
            response = json.load(connection.getresponse())["response"]
            if SIDECAR not in base64.b64decode(response.get("patch", "")).decode():
                raise SystemExit(f"the replica at {address} did not inject a {kind}'s pod: {response}")
        print(f"the replica at {address} has a trusted certificate and injects")


if __name__ == "__main__":
    main()
