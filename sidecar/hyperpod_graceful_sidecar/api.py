"""The routes that the operator calls."""

import asyncio
import hmac
import json
from dataclasses import replace

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from hyperpod_graceful_patch import log
from hyperpod_graceful_patch.protocol import codec, records, sidecar_link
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
        return JSONResponse(codec.to_json(sidecar_link.Delivery(delivered)))

    async def report(request: Request) -> Response:
        authorize(request)
        return Response(report_bytes(agent.report()), media_type="application/json")

    async def save(request: Request) -> JSONResponse:
        authorize(request)
        try:
            asked = codec.decode(sidecar_link.SaveNow, await _body(request))
        except ValueError:
            raise HTTPException(400, 'expected JSON with "id" and "why" as text') from None
        return JSONResponse(
            codec.to_json(sidecar_link.Delivery(agent.tell(replace(asked, id=asked.id[:300]))))
        )

    return Starlette(
        routes=[
            Route(sidecar_link.STATE_ROUTE, state),
            Route(sidecar_link.NOTICE_ROUTE, notice, methods=["POST"]),
            Route(sidecar_link.REPORT_ROUTE, report),
            Route(sidecar_link.SAVE_ROUTE, save, methods=["POST"]),
        ]
    )


def report_bytes(report: records.PodReport) -> bytes:
    """Leaves out the oldest attempts if the report is longer than the operator reads."""
    while len(text := json.dumps(codec.to_json(report)).encode()) > sidecar_link.MOST_REPORT_BYTES:
        report = replace(report, attempts=report.attempts[1:]) if report.attempts else records.PodReport()
    return text


def read_notice(body: bytes) -> sidecar_link.Notice:
    try:
        notice = codec.decode(sidecar_link.Notice, body)
        if json.loads(body)["why"].isprintable():
            return replace(notice, why=notice.why[:300])
    except ValueError:
        log.ignored()
    raise HTTPException(400, 'expected JSON with "attempt" and "why" as text and "at" as a time')


async def _body(request: Request) -> bytes:
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length) > _MOST_BYTES or "transfer-encoding" in request.headers:
        raise HTTPException(413, f"the body must state its length, at most {_MOST_BYTES} bytes")
    try:
        return await asyncio.wait_for(request.body(), _BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HTTPException(408, "the body did not arrive") from None
