"""The routes that the operator calls."""

import asyncio
import hmac
import json
from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from hyperpod_graceful_patch import codec, protocol
from hyperpod_graceful_sidecar.agent_connection import AgentConnection

_MOST_BYTES = 4096
_BODY_SECONDS = 2


def build_app(agent: AgentConnection, token: str) -> Starlette:
    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if not token or not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "this needs the token from the pod's spec")

    async def state(request: Request) -> JSONResponse:
        authorize(request)
        return JSONResponse(codec.to_json(agent.state()))

    async def notice(request: Request) -> JSONResponse:
        authorize(request)
        delivered = agent.tell(read_notice(await _body(request)))
        return JSONResponse(codec.to_json(protocol.Delivery(delivered)))

    routes = [Route(protocol.STATE_ROUTE, state), Route(protocol.NOTICE_ROUTE, notice, methods=["POST"])]
    return Starlette(routes=routes)


def read_notice(body: bytes) -> protocol.Notice:
    try:
        notice = codec.decode(protocol.Notice, body)
        if json.loads(body)["why"].isprintable():
            return replace(notice, why=notice.why[:300])
    except ValueError:
        pass
    raise HTTPException(400, 'expected JSON with "attempt" and "why" as text and "at" as a time')


async def _body(request: Request) -> bytes:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _MOST_BYTES or "transfer-encoding" in request.headers:
        raise HTTPException(413, f"the body must state its length, at most {_MOST_BYTES} bytes")
    try:
        return await asyncio.wait_for(request.body(), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive") from None
