"""The parent's end of the connections from below it: those of ranks, and those of launchers."""

import functools
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from .. import console, log
from ..protocol import codec, rank_link
from .framing import read_lines

_RETRY_SECONDS = 0.1


class RankConnection:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        self.pid: int = struct.unpack("3i", credentials)[0]  # It is 0 for a process of another container.

    def send(self, message: object) -> None:
        """A rank that has stopped reading is cut off, so that it cannot block the parent."""
        line = codec.encode_line(message)
        with log.suppress(OSError):
            if self.socket.send(line, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT) == len(line):
                return
        self.hang_up()

    def hang_up(self) -> None:
        with log.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class RankServer:
    """Each connection has a thread, on which `receive` gets its messages, and None when it has closed."""

    def __init__(
        self, kinds: Callable[[], tuple[type, ...]], receive: Callable[[RankConnection, Any], None]
    ) -> None:
        self._kinds, self._receive = kinds, receive

    def start(self, listener: int) -> None:
        console.start_thread("serving the ranks", lambda: self._accept(socket.socket(fileno=listener)))

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection = RankConnection(listener.accept()[0])
                console.start_thread("serving a rank", functools.partial(self._serve, connection))
            except (OSError, RuntimeError):  # There are no descriptors or threads left, for now.
                log.ignored()
                time.sleep(_RETRY_SECONDS)

    def _serve(self, connection: RankConnection) -> None:
        with connection.socket:
            if not connection.pid:  # With hostNetwork, every pod on the node shares these names.
                return
            for message in self._messages(connection):
                log.debug("pid %d says %s", connection.pid, message)
                try:
                    self._receive(connection, message)
                except Exception as error:
                    console.own_error(f"handling {type(message).__name__}", error)
                    connection.send(rank_link.Failed())  # Whoever waits for an answer goes on as on stock.
            self._receive(connection, None)

    def _messages(self, connection: RankConnection) -> Iterator[object]:
        with log.suppress(OSError, ValueError):
            for line in read_lines(connection.socket.recv):
                if message := codec.decode_line(line, *self._kinds()):
                    yield message
