"""The line to the sidecar: JSON lines over a Unix socket. The agent never waits for it."""

import contextlib
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from . import protocol

Message = dict[str, Any]

_RETRY_SECONDS = 0.25


class Link:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._unsent: deque[bytes] = deque(maxlen=50)  # the sidecar may come up after the agent
        self._last: Message | None = None

    def open(self, folder: str, receive: Callable[[Message], None]) -> None:
        arguments = (os.path.join(folder, protocol.SOCKET), receive)
        threading.Thread(
            target=self._keep, args=arguments, name="hyperpod-graceful-link", daemon=True
        ).start()

    def send(self, message: Message) -> None:
        """Each message is the agent's whole state, so one that repeats the last is dropped."""
        with self._lock:
            if message != self._last:
                self._last = message
                self._queue(message)
            self._flush()

    def _queue(self, message: Message) -> None:
        stamped = {"v": protocol.VERSION, "at": time.time(), **message}
        self._unsent.append(json.dumps(stamped).encode() + b"\n")

    def _flush(self) -> None:
        with contextlib.suppress(OSError):
            while self._socket and self._unsent:
                self._socket.send(self._unsent[0], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                self._unsent.popleft()

    def _keep(self, path: str, receive: Callable[[Message], None]) -> None:
        while True:
            with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(path)
                try:
                    self._attach(connection)
                    with connection.makefile("rb") as lines:
                        for line in lines:
                            receive(json.loads(line))
                finally:
                    with self._lock:
                        self._socket = None
            time.sleep(_RETRY_SECONDS)

    def _attach(self, connection: socket.socket) -> None:
        with self._lock:
            self._socket = connection
            if self._last and not self._unsent:  # a restarted sidecar knows nothing
                self._queue(self._last)
            self._flush()
