"""The routes that the operator calls."""

import asyncio
import hmac
import json
import math

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from hyperpod_graceful_patch import protocol
from hyperpod_graceful_sidecar.follower import Follower, Message

_MOST_BYTES = 4096
_BODY_SECONDS = 2


def build_app(follower: Follower, token: str) -> Starlette:
    def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if not token or not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "this needs the token from the pod's spec")

    async def state(request: Request) -> JSONResponse:
        authorize(request)
        return JSONResponse(follower.state())

    async def notice(request: Request) -> JSONResponse:
        authorize(request)
        delivered = follower.tell({"type": "notice", **read_notice(await _body(request))})
        return JSONResponse({"v": protocol.VERSION, "delivered": delivered})

    routes = [Route(protocol.STATE_ROUTE, state), Route(protocol.NOTICE_ROUTE, notice, methods=["POST"])]
    return Starlette(routes=routes)


def read_notice(body: bytes) -> Message:
    """Unknown fields are ignored, so that a newer operator can add some."""
    try:
        fields = json.loads(body)
        attempt, why, at = fields["attempt"], fields["why"], float(fields["at"])
        if not (
            isinstance(attempt, str) and isinstance(why, str) and why.isprintable() and math.isfinite(at)
        ):
            raise TypeError
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise HTTPException(
            400, 'expected JSON with "attempt" and "why" as text and "at" as a time'
        ) from None
    return {"attempt": attempt, "why": why[:300], "at": at}


async def _body(request: Request) -> bytes:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _MOST_BYTES or "transfer-encoding" in request.headers:
        raise HTTPException(413, f"the body must state its length, at most {_MOST_BYTES} bytes")
    try:
        return await asyncio.wait_for(request.body(), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive") from None
