"""The operator's two HTTP servers: the webhook, and probes with metrics.

We do not use kopf's webhook server: it starts only once the API server has answered, closes its
socket to load a new certificate, and stops with the first watch that fails.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable

import prometheus_client
from aiohttp import web

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.webhook.admission import Admission

Handler = Callable[[web.Request], Awaitable[web.Response]]

MOST_BYTES = 4 * 1024 * 1024  # an update holds two objects, and etcd takes 1.5 MiB each
_BODY_SECONDS = 5


def webhook_app(admission: Admission, stopping: asyncio.Event) -> web.Application:
    def route(review: Callable[[Json], Awaitable[Json]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            response = web.json_response(await review(await _admission_request(request)))
            if stopping.is_set():
                response.force_close()  # makes the API server reconnect, to another replica
            return response

        return handle

    app = web.Application(client_max_size=MOST_BYTES)
    reviews = {"/pods": admission.review_pod, "/repair": admission.repair_pod, "/jobs": admission.review_job}
    app.add_routes(web.post(path, route(review)) for path, review in reviews.items())
    return app


def probe_app(not_ready: Callable[[], str | None]) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")  # runs on the webhook's event loop, so it fails if that hangs

    async def ready(_: web.Request) -> web.Response:
        why = not_ready()
        return web.Response(text=why or "ok", status=503 if why else 200)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=prometheus_client.generate_latest(), content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", metrics)])
    return app


async def _admission_request(request: web.Request) -> Json:
    if (request.content_length or 0) > MOST_BYTES:
        raise web.HTTPRequestEntityTooLarge(MOST_BYTES, request.content_length or 0)
    try:
        inner: Json = json.loads(await asyncio.wait_for(request.read(), _BODY_SECONDS))["request"]
        if not isinstance(inner["uid"], str):
            raise TypeError
    except asyncio.TimeoutError:
        raise web.HTTPRequestTimeout(text="the body did not arrive") from None
    except (ValueError, KeyError, TypeError, RecursionError, ConnectionError):
        raise web.HTTPBadRequest(text="expected an AdmissionReview in JSON, with request.uid") from None
    return inner
