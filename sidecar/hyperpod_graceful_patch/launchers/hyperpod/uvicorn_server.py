"""Stops the agent's uvicorn server promptly, and in a way that runs its lifespan shutdown."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any

from ... import log, waiting

_STARTUP_SECONDS = 2.0
_CONNECTION_SECONDS = 0.5  # After this, a client that never finishes its request is dropped.


class ApiServer:
    def __init__(self, server: Any) -> None:
        self._server = server
        self._main_loop = server.main_loop
        self._wake: Callable[[], object] | None = None
        self._done = threading.Event()
        server.main_loop = self._interruptible_main_loop

    def serve(self, run: Callable[[], None]) -> None:
        try:
            run()
        finally:
            self._done.set()

    def stop(self) -> None:
        # Asked during its start-up, an older uvicorn returns without shutting down.
        waiting.until(lambda: self._wake or self._done.is_set(), time.monotonic() + _STARTUP_SECONDS)
        self._server.should_exit = True
        if self._wake:
            with log.suppress(RuntimeError):  # Its loop has closed already.
                self._wake()
        self._done.wait(_STARTUP_SECONDS)

    async def _interruptible_main_loop(self) -> None:
        # uvicorn's own loop looks at should_exit only ten times a second.
        loop = asyncio.get_running_loop()
        ticking = loop.create_task(self._main_loop())
        self._wake = lambda: loop.call_soon_threadsafe(ticking.cancel)
        await asyncio.wait([ticking])
        if not ticking.cancelled():
            ticking.result()
        loop.call_later(_CONNECTION_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
