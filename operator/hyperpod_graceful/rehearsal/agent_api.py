"""A client for the agent's HTTP API on this machine, as AWS's training operator uses it."""

import http.client
import json
import socket
from dataclasses import dataclass

from hyperpod_graceful.model.names import Json
from hyperpod_graceful_patch.log import ignored


def free_port() -> int:
    """An agent takes seconds to bind its port, so the port is left in TIME_WAIT to reserve it. For a minute
    the kernel does not hand it out as a free port, but a server can still bind it by its number."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()  # the side that closes first is the one that waits
        port: int = probe.getsockname()[1]
        return port


@dataclass(frozen=True)
class AgentApi:
    port: int
    host: str = "127.0.0.1"

    def call(self, method: str, path: str, body: Json | None = None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=5)
        try:
            payload = None if body is None else json.dumps(body)
            connection.request(method, path, payload, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def state(self) -> str | None:
        """`ready`, `running` and so on, or None if no agent answers."""
        try:
            return str(json.loads(self.call("GET", "/status")[1])["status"])
        except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError):
            ignored()
            return None

    def start(self, **fields: object) -> int:
        body = {"rank": 0, "nnodes": 1, "faultCount": 0, "master_addr": "127.0.0.1"}
        return self.call("POST", "/start", {**body, "master_port": str(free_port()), **fields})[0]
