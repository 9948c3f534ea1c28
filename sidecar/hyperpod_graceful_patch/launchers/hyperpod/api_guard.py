"""ASGI middleware in front of the agent's API. Until termination it changes no answer."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from ... import log
from .link import AgentLink
from .messages import StartRequest

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]


class ApiGuard:
    def __init__(self, app: Callable[[Event, Receive, Send], Awaitable[None]], link: AgentLink) -> None:
        self._app, self._link = app, link
        self._stop_asked = False

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        route, terminating = f"{scope.get('method')} {scope.get('path')}", self._link.terminating
        if route == "POST /shutdown" and self._link.is_open:
            self._link.terminate(route)
            await _answer(send, 200, b"")
        elif scope["type"] == "http" and self._link.is_loading:
            # Agent 1.0 serves while it is half constructed, and would answer with a traceback.
            await _answer(send, 503, b'{"detail":"the agent is starting"}')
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
                with log.suppress(ValueError, KeyError, TypeError, OverflowError):
                    fields = json.loads(body)
                    number, nodes, rank = (int(fields[key]) for key in ("faultCount", "nnodes", "rank"))
                    master = str(fields.get("master_addr")).strip("[]")
                    port = str(fields.get("master_port"))
                    self._link.next_start = StartRequest(
                        number, nodes, rank, master, int(port) if port.isdecimal() else 0
                    )
            return message

        return noting

    def _never_ready(self, send: Send) -> Send:
        held = False

        async def sending(message: Event) -> None:
            nonlocal held
            if self._link.terminating and message.get("status") == 200:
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
