"""JSON requests to the Kubernetes API. The official client supplies the credentials and TLS."""

import json
import os
from typing import Any
from urllib.parse import urlencode

import urllib3
from kubernetes import client, config

from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import Json


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0 if the API server did not answer

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 409, 429) or self.status >= 500


class Kube:
    """Plain dicts in and out: the client's models would drop fields that they do not know."""

    def __init__(self, configuration: Any, namespace: str = "default") -> None:
        self.namespace = namespace
        self._configuration = configuration
        configuration.connection_pool_maxsize = 16
        self._pool = client.ApiClient(configuration).rest_client.pool_manager

    @classmethod
    def in_cluster(cls) -> "Kube":
        configuration = client.Configuration()
        config.load_incluster_config(configuration)
        return cls(configuration)

    @classmethod
    def from_kubeconfig(cls, context: str | None = None, namespace: str | None = None) -> "Kube":
        configuration = client.Configuration()
        files = os.environ.get("KUBECONFIG") or None
        try:
            config.load_kube_config(files, context, configuration, persist_config=False)
            contexts, current = config.list_kube_config_contexts(files)
        except Exception as error:  # it lets through whatever a broken file causes
            raise InputError(f"cannot use the kubeconfig: {' '.join(str(error).split())}") from None
        chosen = next((entry for entry in contexts if entry["name"] == context), current)
        return cls(configuration, namespace or chosen["context"].get("namespace") or "default")

    def get(self, path: str, timeout: float = 10, **query: object) -> Json:
        return self.send("GET", path, None, timeout, **query)

    def find(self, path: str, timeout: float = 10) -> Json | None:
        try:
            return self.get(path, timeout)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def send(self, method: str, path: str, body: Json | None, timeout: float = 10, **query: object) -> Json:
        answer: Json = json.loads(self.text(method, path, body, timeout, **query))
        return answer

    def text(self, method: str, path: str, body: Json | None, timeout: float = 10, **query: object) -> str:
        headers = {entry["key"]: entry["value"] for entry in self._configuration.auth_settings().values()}
        headers = {
            "Content-Type": "application/json",
            **{key: value for key, value in headers.items() if value},
        }
        url = f"{self._configuration.host.rstrip('/')}{path}?{urlencode(query)}"
        payload = None if body is None else json.dumps(body)
        try:
            response = self._pool.request(
                method, url, body=payload, headers=headers, timeout=timeout, retries=False
            )
        except urllib3.exceptions.HTTPError as error:
            raise ApiError(
                0, f"no answer from the API server at {self._configuration.host}: {error}"
            ) from None
        text: str = response.data.decode(errors="replace")
        if response.status >= 300:
            raise ApiError(response.status, _message(text) or f"the API server answered {response.status}")
        return text


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text.strip()[:200]
