"""The connection to the sidecar: JSON lines over a Unix socket. The parent never waits for it."""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ... import console, log
from ...links.framing import read_lines
from ...protocol import codec, pod_files
from ...protocol.sidecar_link import AgentState, HookExpected, Notice, SaveNow, Terminate

Receive = Callable[[Terminate | Notice | SaveNow | HookExpected], None]

_RETRY_SECONDS = 0.25


class SidecarConnection:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._unsent: deque[bytes] = deque(maxlen=50)  # The sidecar may come up after us.
        self._sending = b""  # The rest of a line that the socket had no room for.
        self._last: AgentState | None = None

    def open(self, folder: str, receive: Receive) -> None:
        path, handle = (
            os.path.join(folder, pod_files.SOCKET),
            console.surviving("hearing the sidecar")(receive),
        )
        console.start_thread("connecting to the sidecar", lambda: self._stay_connected(path, handle))

    def send(self, message: AgentState) -> None:
        """Each message is the pod's whole state, so one that repeats the last is dropped."""
        with self._lock:
            if message != self._last:
                self._last = message
                self._queue(message)
            self._flush()

    def _queue(self, message: AgentState) -> None:
        self._unsent.append(codec.encode_line(replace(message, at=time.time())))

    def _flush(self) -> None:
        with log.suppress(OSError):
            while self._socket and (self._sending or self._unsent):
                self._sending = self._sending or self._unsent.popleft()
                sent = self._socket.send(self._sending, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                self._sending = self._sending[sent:]

    def _stay_connected(self, path: str, receive: Receive) -> None:
        while True:
            with log.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
                if connection.connect_ex(path) == 0:
                    self._follow(connection, receive)
            time.sleep(_RETRY_SECONDS)

    def _follow(self, connection: socket.socket, receive: Receive) -> None:
        try:
            self._attach(connection)
            for line in read_lines(connection.recv):
                if message := codec.decode_line(line, Terminate, Notice, SaveNow, HookExpected):
                    receive(message)
        finally:
            with self._lock:
                self._socket = None

    def _attach(self, connection: socket.socket) -> None:
        with self._lock:
            self._socket, self._sending = connection, b""
            if self._last and not self._unsent:  # A restarted sidecar knows nothing.
                self._queue(self._last)
            self._flush()
