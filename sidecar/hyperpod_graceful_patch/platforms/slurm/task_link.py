"""A task's end of the step link."""

import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ... import console, log
from ...links.framing import read_lines
from ...links.handshake import greet_hub
from ...protocol import codec
from ...protocol.step_link import StepState, TaskState

_CONNECT_SECONDS = 10.0
_TRIES = 8  # Thousands of tasks connect at once, and the listener takes only so many at a time.
_FLUSH_SECONDS = 1.0


class TaskLink:
    """`on_stop` gets the cause, on the link's thread."""

    def __init__(self, address: tuple[str, int], secret: str, own: TaskState) -> None:
        self.address, self.own, self.step = address, own, StepState()
        self.problem: str | None = None  # Why there is no link, once we have given up.
        self._secret = secret
        self._changed, self._ended = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._is_closing = False

    def open(self, on_stop: Callable[[str], None]) -> None:
        console.start_thread("keeping the step link", lambda: self._run(on_stop))

    def tell(self, **fields: Any) -> None:
        with self._lock:
            if (own := replace(self.own, **fields)) != self.own:
                self.own = own
                self._changed.set()

    def close(self) -> None:
        """Our srun hangs up once it has read all, so it has the record before it sees the step end."""
        self._is_closing = True
        self._changed.set()
        if self.own.record:
            self._ended.wait(_FLUSH_SECONDS)

    def _run(self, on_stop: Callable[[str], None]) -> None:
        for number in range(_TRIES):
            try:
                why = self._converse(on_stop)
            except (OSError, ValueError) as error:
                log.ignored()
                why = str(error)
            if why is None:
                break
            time.sleep(0.02 * 2**number)
        self.problem = why
        self._ended.set()
        if why is None and not self._is_closing:
            on_stop("the end of srun")

    def _converse(self, on_stop: Callable[[str], None]) -> str | None:
        """Returns why there was no link, or None when one has ended."""
        with socket.create_connection(self.address, _CONNECT_SECONDS) as connection:
            lines = read_lines(connection.recv)
            if why := greet_hub(connection, lines, self._secret):
                return why
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.tell(hub_host=connection.getsockname()[0])
            console.start_thread("writing to the step link", lambda: self._write(connection))
            with log.suppress(OSError):
                for line in lines:
                    self.step = codec.decode(StepState, line)
                    if self.step.stop:
                        on_stop(self.step.stop)
        return None

    def _write(self, connection: socket.socket) -> None:
        with log.suppress(OSError):
            while True:
                self._changed.clear()
                is_last = self._is_closing
                connection.sendall(codec.encode_line(self.own), socket.MSG_NOSIGNAL)
                if is_last:
                    connection.shutdown(socket.SHUT_WR)
                    return
                self._changed.wait()
