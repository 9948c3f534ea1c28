"""The sidecar's four tasks. None depends on another, so a taken port costs only the operator's calls."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Iterator, Mapping

import uvicorn
from starlette.applications import Starlette

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.platforms.state_folder import StateFolder
from hyperpod_graceful_patch.protocol import pod_files, sidecar_link
from hyperpod_graceful_sidecar import unpatched
from hyperpod_graceful_sidecar.agent_connection import AgentConnection
from hyperpod_graceful_sidecar.api import build_app
from hyperpod_graceful_sidecar.timeline import note

_POD_PERIOD = 0.2  # SIGTERM usually gets to the agent first, so this need not be quick
_BIND_PERIOD = 2


def run(folder: str, environ: Mapping[str, str], started: float) -> None:
    agent = AgentConnection(hook_expected=variables.DRAIN_AFTER in environ)
    host = environ.get(variables.HOST, "127.0.0.1")
    port = int(environ.get(variables.PORT, sidecar_link.DEFAULT_PORT))
    agent_port = int(environ.get(variables.AGENT_PORT, variables.DEFAULT_AGENT_PORT))

    async def watch_for_stock_agent() -> None:
        # In a pod with no agent, whatever listens on the agent's port is the user's own.
        if environ.get(variables.PARENT) != variables.ALWAYS:
            await unpatched.detect_unpatched_agent(
                agent, list(dict.fromkeys([host, "127.0.0.1"])), agent_port
            )

    async def tasks() -> None:
        await asyncio.gather(
            _listen(agent, folder),
            _watch_pod(agent, folder, environ.get(variables.DRAIN_AFTER, "0"), started),
            _serve(build_app(agent, environ.get(variables.TOKEN, "")), host, port),
            watch_for_stock_agent(),
        )

    asyncio.run(tasks())


async def _listen(agent: AgentConnection, folder: str) -> None:
    path = os.path.join(folder, pod_files.SOCKET)
    try:
        server = await asyncio.start_unix_server(agent.follow, path, limit=4 * sidecar_link.MOST_REPORT_BYTES)
        os.chmod(path, 0o666)  # The trainer may run as anyone.
    except OSError as error:
        note("warning", f"cannot follow the agent ({error}); SIGTERM still drains it")
        return
    await server.serve_forever()


async def _watch_pod(agent: AgentConnection, folder: str, drain_after: str, started: float) -> None:
    # A file from before our start was left by an earlier sidecar, and postStart is about to remove it.
    marks = StateFolder(folder)
    while (age := marks.age(pod_files.POD_GOING)) is None or age > time.monotonic() - started:
        await asyncio.sleep(_POD_PERIOD)
    note(
        "going", "the pod is being terminated" + ("" if drain_after == "0" else "; its preStop hook is first")
    )
    if drain_after != variables.NEVER:
        await asyncio.sleep(float(drain_after))
        agent.terminate()


async def _serve(app: Starlette, host: str, port: int) -> None:
    listener, warned = None, False
    while listener is None:
        try:
            listener = socket.create_server(
                (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            if not warned:
                note(
                    "warning",
                    f"cannot listen on port {port} ({os.strerror(error.errno or 0)}): no peer notices",
                )
            warned = True
            await asyncio.sleep(_BIND_PERIOD)
    if warned:
        note("listening", f"port {port} is free now")
    options = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        log_level="error",
        limit_concurrency=200,
        proxy_headers=False,
    )
    await _QuietServer(options).serve([listener])


class _QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `main.leave` handles the signals.

    async def main_loop(self) -> None:
        await asyncio.Event().wait()  # uvicorn's own loop would wake ten times a second.
