"""torchrun's connection to the parent. Once the parent is lost, every question gets Go, as on stock."""

import contextlib
import os
import queue
import socket
import threading
from collections.abc import Callable

from .... import variables
from ....protocol import codec
from .messages import FROM_PARENT, Draining, Go, Leave


class ParentLink:
    """`on_order` runs on a thread of its own, because the main thread may be blocked inside torch."""

    def __init__(self, on_order: Callable[[Draining | Leave], None]) -> None:
        self.is_lost = False
        self._on_order = on_order
        self._answers: queue.SimpleQueue[Go] = queue.SimpleQueue()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)

    def open(self) -> None:
        """Raises OSError if there is no parent."""
        try:
            self._socket.connect("\0" + os.environ.get(variables.RANK_SOCKET, "hyperpod-graceful-none"))
        except OSError:
            self._socket.close()
            raise
        threading.Thread(target=self._read, name="hyperpod-graceful", daemon=True).start()

    def tell(self, message: object) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(codec.encode_line(message), socket.MSG_NOSIGNAL)

    def ask(self, message: object) -> Go:
        if self.is_lost:
            return Go()
        self.tell(message)
        return self._answers.get()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as lines:
                for line in lines:
                    message = codec.decode_line(line, *FROM_PARENT)
                    if isinstance(message, Go):
                        self._answers.put(message)
                    elif message:
                        threading.Thread(target=self._on_order, args=(message,), daemon=True).start()
        finally:
            self.is_lost = True
            self._answers.put(Go())
            self._socket.close()
