"""ASGI middleware in front of the agent's API. It adds the job link's route, and until
termination changes no other answer."""

import contextlib
import json
from collections.abc import Awaitable, Callable

from ...core.attempt import Start
from ...protocol import peer_link
from .host import HyperPodHost
from .link_route import Event, LinkRoute, Receive, Send


class ApiGuard:
    def __init__(self, app: Callable[[Event, Receive, Send], Awaitable[None]], host: HyperPodHost, port: int):
        self._app, self._host, self._supervisor = app, host, host.supervisor
        self._port = port  # Every agent of a job has the same, so the hub is found on it.
        self._stop_asked = False
        self._link = LinkRoute(host.supervisor.peers)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        route = f"{scope.get('method')} {scope.get('path')}"
        terminating = self._supervisor.terminating
        if route == "POST /shutdown":
            self._supervisor.terminate(route)
            await _answer(send, 200, b"")
        elif scope["type"] == "http" and self._host.is_loading:
            # Agent 1.0 serves while it is half constructed, and would answer with a traceback.
            await _answer(send, 503, b'{"detail":"the agent is starting"}')
        elif route == f"POST {peer_link.LINK_ROUTE}":
            await self._link(receive, send)
        elif route == "POST /stop" and terminating:
            self._stop_asked = True
            await _answer(send, 200, b"")
        elif route == "POST /start" and terminating:
            await _answer(send, 409, b'{"detail":"the agent is terminating"}')
        elif route == "POST /start":
            await self._app(scope, self._noting_start(receive), send)
        elif route in ("GET /status", "POST /update"):
            await self._app(scope, receive, self._never_ready(send))
        else:
            await self._app(scope, receive, send)

    def _noting_start(self, receive: Receive) -> Receive:
        body = bytearray()

        async def noting() -> Event:
            message = await receive()
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                # The agent itself refuses a bad body.
                with contextlib.suppress(ValueError, KeyError, TypeError, OverflowError):
                    fields = json.loads(body)
                    number, nodes, rank = (int(fields[key]) for key in ("faultCount", "nnodes", "rank"))
                    master = str(fields.get("master_addr")).strip("[]")
                    self._host.next_start = Start(number, nodes, rank, master, self._port)
            return message

        return noting

    def _never_ready(self, send: Send) -> Send:
        held = False

        async def sending(message: Event) -> None:
            nonlocal held
            if self._supervisor.terminating and message.get("status") == 200:
                held = True  # _answer sends the headers, because the body's length changes.
            elif held:
                status = json.loads(message["body"])
                if self._stop_asked or status.get("status") == "ready":
                    status["status"] = "stopping"
                await _answer(send, 200, json.dumps(status, separators=(",", ":")).encode())
            else:
                await send(message)

        return sending


async def _answer(send: Send, status: int, body: bytes) -> None:
    headers = [(b"content-length", str(len(body)).encode())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
