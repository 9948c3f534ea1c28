"""A rank's connection to its own agent."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from .. import codec, protocol

_INCOMING = (protocol.SaveRequest, protocol.Exchanged, protocol.Broken)


class Connection:
    def __init__(self) -> None:
        """Raises OSError if there is no agent."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._sending = threading.Lock()
        try:
            self._socket.settimeout(None)  # the script may have set a default
            self._socket.connect("\0" + os.environ.get(protocol.RANK_SOCKET, "hyperpod-graceful-none"))
        except OSError:
            self.close()
            raise
        # A DataLoader worker that kept a copy would hide the rank's death from the agent.
        os.register_at_fork(after_in_child=self._forget)

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(codec.encode_line(message), socket.MSG_NOSIGNAL)

    def listen(self, receive: Callable[[object], None]) -> None:
        """Calls `receive` on a thread of its own. The connection's end comes as Broken."""
        threading.Thread(target=self._read, args=(receive,), name="hyperpod-graceful", daemon=True).start()

    def close(self) -> None:
        self._socket.close()

    def _forget(self) -> None:
        self._sending = threading.Lock()  # a thread that the child does not have may hold it
        self.close()

    def _read(self, receive: Callable[[object], None]) -> None:
        # Not makefile(), which would keep the descriptor open in a forked child.
        rest = b""
        try:
            while chunk := self._socket.recv(65536):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    with contextlib.suppress(ValueError):
                        receive(codec.decode_line(line, *_INCOMING))
        except OSError:
            pass
        finally:
            receive(protocol.Broken("a rank has lost its connection to the agent"))
