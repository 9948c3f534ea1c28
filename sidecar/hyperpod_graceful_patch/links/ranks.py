"""The supervisor's end of the ranks' connections."""

import contextlib
import selectors
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from ..protocol import codec
from .framing import READ_SIZE, LineReader


class RankConnection:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.lines = LineReader()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self.pid: int = struct.unpack("3i", credentials)[0]  # It is 0 for a process of another container.

    def send(self, message: object) -> None:
        """A rank that has stopped reading is cut off, so that it cannot block the supervisor."""
        try:
            self.socket.sendall(codec.encode_line(message), socket.MSG_NOSIGNAL)
        except OSError:
            self.hang_up()

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class RankServer:
    """`receive` gets each message on the server's thread, and None when a connection has closed."""

    def __init__(
        self, listener: int, kinds: tuple[type, ...], receive: Callable[[RankConnection, Any], None]
    ) -> None:
        self._kinds, self._receive = kinds, receive
        self._selector = selectors.DefaultSelector()
        self._listener = socket.socket(fileno=listener)
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="hyperpod-graceful-ranks", daemon=True).start()

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.data is None:
                    self._accept()
                elif not self._read(key.data):
                    self._selector.unregister(key.fileobj)
                    self._receive(key.data, None)
                    key.data.socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection = RankConnection(self._listener.accept()[0])
            connection.socket.setblocking(False)
            if connection.pid:
                self._selector.register(connection.socket, selectors.EVENT_READ, connection)
            else:  # With hostNetwork, every pod on the node shares these names.
                connection.socket.close()

    def _read(self, connection: RankConnection) -> bool:
        try:
            data = connection.socket.recv(READ_SIZE)
            messages = [codec.decode_line(line, *self._kinds) for line in connection.lines.feed(data)]
        except (OSError, ValueError):
            return False
        for message in filter(None, messages):
            self._receive(connection, message)
        return bool(data)
