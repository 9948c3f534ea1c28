"""A rank's connection to its supervisor."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable

from .. import variables
from ..links import framing
from ..protocol import codec, rank_link

_INCOMING = (rank_link.SaveRequest, rank_link.Exchanged, rank_link.Broken)
_SEND_TIMEOUT = struct.pack("ll", 5, 0)  # seconds and microseconds


class Connection:
    def __init__(self) -> None:
        """Raises OSError if there is no supervisor."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._sending = threading.Lock()
        try:
            self._socket.settimeout(None)  # the script may have set a default
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_TIMEOUT)
            self._socket.connect("\0" + os.environ.get(variables.RANK_SOCKET, "hyperpod-graceful-none"))
        except OSError:
            self.close()
            raise
        # A DataLoader worker that kept a copy would hide the rank's death from the supervisor.
        os.register_at_fork(after_in_child=self._forget)

    def send(self, message: object) -> None:
        """A supervisor that has stopped reading is cut off, so that it cannot block training."""
        with self._sending, contextlib.suppress(OSError):
            try:
                self._socket.sendall(codec.encode_line(message), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                self._socket.shutdown(socket.SHUT_RDWR)

    def listen(self, receive: Callable[[object], None]) -> None:
        """Calls `receive` on a thread of its own. The connection's end comes as Broken."""
        threading.Thread(target=self._read, args=(receive,), name="hyperpod-graceful", daemon=True).start()

    def close(self) -> None:
        self._socket.close()

    def _forget(self) -> None:
        self._sending = threading.Lock()  # a thread that the child does not have may hold it
        self.close()

    def _read(self, receive: Callable[[object], None]) -> None:
        try:
            for line in framing.read_lines(self._socket.recv):
                with contextlib.suppress(ValueError):
                    receive(codec.decode_line(line, *_INCOMING))
        except OSError:
            pass
        finally:
            receive(rank_link.Broken("a rank has lost its connection to the agent"))
