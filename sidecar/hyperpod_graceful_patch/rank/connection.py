"""The connection of a rank, or of a launcher, to the parent."""

import os
import socket
import struct
import threading
from collections.abc import Callable
from typing import TypeVar

from .. import log, variables
from ..links import framing
from ..protocol import codec, rank_link

T = TypeVar("T")

_FOR_RANKS = (rank_link.SaveRequest, rank_link.Exchanged, rank_link.Broken, rank_link.Suspect, rank_link.Lost)
_SEND_TIMEOUT = struct.pack("ll", 5, 0)  # Seconds and microseconds.


class Connection:
    def __init__(self) -> None:
        """Raises OSError if there is no parent."""
        self._socket = _connect()
        self._sending = threading.Lock()
        # A DataLoader worker that kept a copy would hide the rank's death from the parent.
        os.register_at_fork(after_in_child=self._forget)

    def send(self, message: object) -> None:
        """A parent that has stopped reading is cut off, so that it cannot block training."""
        with self._sending:
            try:
                self._socket.sendall(codec.encode_line(message), socket.MSG_NOSIGNAL)
            except OSError:
                log.ignored()
                self.hang_up()

    def listen(self, receive: Callable[[object], None], kinds: tuple[type, ...] = _FOR_RANKS) -> None:
        """Calls `receive` on a thread of its own. The connection's end comes as Broken."""
        threading.Thread(
            target=self._read, args=(receive, kinds), name="hyperpod-graceful", daemon=True
        ).start()

    def hang_up(self) -> None:
        with log.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _forget(self) -> None:
        self._sending = threading.Lock()  # A thread that the child does not have may hold it.
        self._socket.close()

    def _read(self, receive: Callable[[object], None], kinds: tuple[type, ...]) -> None:
        try:
            for line in framing.read_lines(self._socket.recv):
                with log.suppress(ValueError):
                    receive(codec.decode_line(line, *kinds))
        except OSError:
            log.ignored()
        finally:
            receive(rank_link.Broken("a rank has lost its connection to the parent"))


def ask(question: object, default: T, seconds: float | None = None) -> T:
    """Asks on a connection of its own. With no answer of the default's type in time, it gives the default."""
    with log.suppress(OSError, ValueError), _connect() as connection:
        connection.sendall(codec.encode_line(question), socket.MSG_NOSIGNAL)
        connection.settimeout(seconds)
        for line in framing.read_lines(connection.recv):
            return codec.decode_line(line, type(default)) or default
    return default


def _connect() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # The script may have set a default.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
        connection.connect("\0" + (os.environ.get(variables.RANK_SOCKET) or "hyperpod-graceful-none"))
    except OSError:
        connection.close()
        raise
    return connection
