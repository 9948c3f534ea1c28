"""Looks for an agent that runs without the patch, for as long as none has connected."""

import asyncio
import time

from hyperpod_graceful_sidecar.agent_connection import AgentConnection
from hyperpod_graceful_sidecar.timeline import note

NO_AGENT_SECONDS = 600.0  # This allows for pulling a large image and installing packages.
_PERIOD = 2.0


async def detect_unpatched_agent(
    connection: AgentConnection, hosts: list[str], port: int, patience: float = NO_AGENT_SECONDS
) -> None:
    deadline = time.monotonic() + patience
    answered = False
    while connection.agent == "none":
        # A patched agent connects before its API is up. One more round allows for our own restart.
        if answered:
            connection.agent = "unpatched"
            note("unpatched", "the agent is up without the patch and will end as stock: is PYTHONPATH reset?")
            return
        answered = any([await _is_agent(host, port) for host in hosts])
        if time.monotonic() > deadline and not answered:
            deadline = float("inf")
            note("warning", f"no agent after {patience:.0f}s: does the command ever reach hyperpodrun?")
        await asyncio.sleep(_PERIOD)


async def _is_agent(host: str, port: int) -> bool:
    async def ask() -> bytes:
        reader, writer = await asyncio.open_connection(host, port)
        try:
            writer.write(b"GET /status HTTP/1.0\r\n\r\n")
            return await reader.readuntil(b'"transitions"')
        finally:
            writer.close()

    try:
        return bool(await asyncio.wait_for(ask(), 1))
    except (OSError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError):
        return False
