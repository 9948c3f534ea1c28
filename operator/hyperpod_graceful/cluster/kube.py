"""JSON requests to the Kubernetes API. The official client supplies the credentials and TLS."""

import json
import os
import time
from collections.abc import Iterator
from typing import Any

import urllib3
from kubernetes import client, config

from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.fields import count
from hyperpod_graceful.model.names import Json
from hyperpod_graceful_patch.log import debug, ignored

_PAGE = 250
_LONGEST_RETRY_AFTER = 60


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status  # 0 if the API server did not answer
        self.retry_after = retry_after  # the seconds that the API server asks us to wait

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 409, 429) or self.status >= 500


class Kube:
    """Takes and returns plain dicts, because the client's models drop fields that they do not know."""

    def __init__(self, configuration: Any, namespace: str = "default") -> None:
        self.namespace = namespace
        configuration.connection_pool_maxsize = 16
        configuration.retries = False
        self._client = client.ApiClient(configuration)

    @classmethod
    def in_cluster(cls) -> "Kube":
        configuration = client.Configuration()
        config.load_incluster_config(configuration)
        return cls(configuration)

    @classmethod
    def from_kubeconfig(
        cls, context: str | None = None, namespace: str | None = None, kubeconfig: str | None = None
    ) -> "Kube":
        configuration = client.Configuration()
        files = kubeconfig or os.environ.get("KUBECONFIG") or None
        try:
            config.load_kube_config(files, context, configuration, persist_config=False)
            contexts, current = config.list_kube_config_contexts(files)
        except Exception as error:  # The client raises errors of any type for a broken file.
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

    def list(self, path: str, timeout: float = 10, **query: object) -> Iterator[Json]:
        """Lists in pages. If a page's token has expired, the list starts again, without repeating an item."""
        yielded: set[str] = set()
        paging: Json = {"limit": _PAGE}
        while True:
            try:
                page = self.get(path, timeout, **query, **paging)
            except ApiError as error:
                if error.status != 410 or "continue" not in paging:
                    raise
                paging = {}  # a list in one piece has no token that could expire again
                continue
            items = {item["metadata"]["uid"]: item for item in page["items"] or ()}
            yield from (item for uid, item in items.items() if uid not in yielded)
            yielded.update(items)
            if not (token := page["metadata"].get("continue")):
                return
            paging["continue"] = token

    def patch(self, path: str, changes: Json) -> Json:
        return self.send("PATCH", path, changes)

    def delete(self, path: str, **preconditions: str) -> None:
        """With `uid` or `resourceVersion`, an object that no longer has that value stays, with a 409."""
        self.send("DELETE", path, {"preconditions": preconditions, "propagationPolicy": "Background"})

    def send(self, method: str, path: str, body: Json | None, timeout: float = 10, **query: object) -> Json:
        answer: Json = json.loads(self.text(method, path, body, timeout, **query))
        return answer

    def text(self, method: str, path: str, body: Json | None, timeout: float = 10, **query: object) -> str:
        """Follows a Retry-After for as long as `timeout` allows. Callers decide on any other retry."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._request(method, path, body, timeout, dict(query))
            except ApiError as error:
                timeout = deadline - time.monotonic() - error.retry_after
                if not error.retry_after or timeout <= 0:
                    raise
                time.sleep(error.retry_after)

    def _request(self, method: str, path: str, body: Json | None, timeout: float, query: Json) -> str:
        """A PATCH is a JSON merge patch. `accept` in the query becomes that header."""
        headers = {"Content-Type": f"application/{'merge-patch+' if method == 'PATCH' else ''}json"}
        if "accept" in query:
            headers["Accept"] = str(query.pop("accept"))
        try:
            # The client adds the credentials, and first renews those that have expired.
            request = self._client.param_serialize(
                method, path, None, query, headers, body, auth_settings=["BearerToken"]
            )
            response = self._client.call_api(*request, _request_timeout=timeout)
            text: str = response.read().decode(errors="replace")
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            host, why = self._client.configuration.host, " ".join(str(error).split())
            raise ApiError(0, f"no answer from the API server at {host}: {why}") from None
        debug("%s %s %s: %s", method, path, query, response.status)
        if response.status >= 300:
            asked = count(response.getheader("Retry-After")) if response.status in (429, 503) else None
            message = _message(text) or f"the API server answered {response.status}"
            raise ApiError(response.status, message, min(asked or 0, _LONGEST_RETRY_AFTER))
        return text


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        ignored()
        return text.strip()[:200]
