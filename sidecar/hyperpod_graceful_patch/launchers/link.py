"""A launcher's link to the parent. Once the parent is lost, each question gets the answer of stock."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .. import console
from ..protocol.launcher_link import Hello, Leave, Welcome
from ..protocol.rank_link import Broken
from ..rank.connection import Connection, ask

T = TypeVar("T")

_WELCOME_SECONDS = 30.0


class ParentLink:
    """`on_order` runs on a thread of its own, because the main thread may be blocked inside torch."""

    def __init__(self, on_order: Callable[[Any], None], *orders: type) -> None:
        self.is_open = False
        self._on_order, self._orders = on_order, orders
        self._connection: Connection | None = None
        self._greeted = threading.Event()

    def open(self, launcher: str) -> None:
        """Raises OSError if there is no parent."""
        self._connection = Connection()
        self._connection.listen(self._receive, (Welcome, Leave, *self._orders))
        self._connection.send(Hello(launcher))
        self._greeted.wait(_WELCOME_SECONDS)

    def ask(self, question: object, as_stock: T, seconds: float | None = None) -> T:
        """Any thread may ask, and so may a signal handler."""
        return ask(question, as_stock, seconds) if self.is_open else as_stock

    def close(self) -> None:
        if self._connection:
            self._connection.hang_up()

    def _receive(self, message: object) -> None:
        if isinstance(message, Welcome | Broken):
            self.is_open = isinstance(message, Welcome)
        elif message:
            console.start_thread("following an order", lambda: self._on_order(message))
        self._greeted.set()
