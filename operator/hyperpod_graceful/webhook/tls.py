"""Keeps the webhook's certificate in step with its Secret and with what the API server trusts."""

import asyncio
import base64
import logging
import math
import os
import ssl
import time

from hyperpod_graceful.cluster import metrics
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.webhook import certificates
from hyperpod_graceful.webhook.certificates import Certificate
from hyperpod_graceful_patch.log import ignored

log = logging.getLogger(__name__)

SECRET_KEY = "certificates.pem"
_PERIOD = 3.0


class Tls:
    def __init__(self, config: Config, kube: Kube) -> None:
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._config, self._kube = config, kube
        self._secret_path = f"/api/v1/namespaces/{config.namespace}/secrets/{config.certificate_secret}"
        # A renewal takes a few periods, and has to fit in a third of the lifetime.
        self._period = min(_PERIOD, (config.certificate_lifetime or math.inf) / 30)
        self._served = b""
        self._expires = 0.0
        self._trusted_since: dict[bytes, float] = {}

    @property
    def ready(self) -> bool:
        return self._expires > time.time()

    async def keep(self) -> None:
        last_error = None
        while True:
            try:
                self._serve(await asyncio.to_thread(self._fetch))
                last_error = None
            except (ApiError, ssl.SSLError, ValueError) as error:
                ignored()
                lost_race = isinstance(error, ApiError) and error.status == 409  # the other replica won
                if not lost_race and str(error) != last_error:
                    log.warning("cannot refresh the certificate: %s", error)
                last_error = str(error)
                await asyncio.sleep(error.retry_after if isinstance(error, ApiError) else 0)
            await asyncio.sleep(self._period if self.ready else 0.3)

    def _fetch(self) -> bytes:
        """The certificate to serve, followed by its key. If replicas renew it at once, one wins."""
        secret = self._kube.get(self._secret_path)
        data = {key: base64.b64decode(value) for key, value in (secret.get("data") or {}).items()}
        if self._config.certificate_lifetime is None:
            return data.get("tls.crt", b"") + b"\n" + data.get("tls.key", b"")
        stored = certificates.parse(data.get(SECRET_KEY, b""))
        wanted = certificates.renewed(
            stored, self._config.hostname, time.time(), self._config.certificate_lifetime
        )
        if wanted != stored:
            text = b"".join(each.pem + each.key for each in wanted)
            self._kube.send("PUT", self._secret_path, {**secret, "data": {SECRET_KEY: _encode(text)}})
        self._update_ca_bundle(wanted)
        now = time.monotonic()
        self._trusted_since = {each.pem: self._trusted_since.get(each.pem, now) for each in wanted}
        # Every API server gets time to learn of a certificate before it is served.
        settled = [each for each in wanted if now - self._trusted_since[each.pem] >= 2 * self._period]
        chosen = settled[-1] if settled else wanted[0]
        return chosen.pem + chosen.key if settled or not self.ready else self._served

    def _update_ca_bundle(self, wanted: list[Certificate]) -> None:
        configuration = self._kube.get(self._config.webhook_path)
        clients = [webhook["clientConfig"] for webhook in configuration.get("webhooks") or []]
        trusted = b"".join(base64.b64decode(client.get("caBundle", "")) for client in clients)
        bundle = _encode(certificates.bundle(trusted, wanted, time.time()))
        if any(client.get("caBundle") != bundle for client in clients):
            for client in clients:
                client["caBundle"] = bundle
            self._kube.send("PUT", self._config.webhook_path, configuration)

    def _serve(self, text: bytes) -> None:
        """New connections get the new certificate, and open ones are left alone."""
        if text == self._served:
            return
        with open(os.memfd_create("tls"), "wb", buffering=0) as file:  # the key never touches a disk
            file.write(text)
            path = f"/proc/self/fd/{file.fileno()}"
            # Try the pair on a spare context first, since a failed load would spoil the live one.
            ssl.create_default_context(ssl.Purpose.CLIENT_AUTH).load_cert_chain(path)
            self.context.load_cert_chain(path)
        self._served, self._expires = text, certificates.parse(text)[0].expires
        metrics.certificate_expiry.set(self._expires)
        log.info("serving a new certificate", extra={"expires": self._expires})


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
