"""The listener of a link between nodes, with bounds on what a stranger can cost."""

import resource
import selectors
import socket
import threading
import time
from collections.abc import Callable

from .. import console, log
from .accepted import Accepted

Accept = Callable[[Callable[[], None]], Accepted]

GREETING_SECONDS = 5.0
MOST_STRANGERS = 256  # Connections that have not been admitted yet. A newer one displaces the oldest.
_SPARE_DESCRIPTORS = 256  # The ranks' connections must never run short.


class _Client:
    def __init__(self, connection: socket.socket, peer: Accepted) -> None:
        self.socket, self.peer, self.unsent = connection, peer, b""


class Listener:
    def __init__(self, accept: Accept, port: int, host: str = "") -> None:
        """Raises OSError. Port 0 is any free one. Like torch's own store, it listens on every address."""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._server = socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)
        self.port: int = self._server.getsockname()[1]
        self._accept = accept
        self._clients: set[_Client] = set()
        self._strangers: dict[_Client, float] = {}  # with the time by which each must be admitted
        self._alarm, self._button = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._is_closed = False
        for each in (self._server, self._alarm, self._button):
            each.setblocking(False)
        self._selector.register(self._server, selectors.EVENT_READ)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._thread = threading.Thread(
            target=console.surviving("listening")(self._serve), name="hyperpod-graceful-listener", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake()
        self._thread.join()
        for each in (self._server, self._alarm, self._button, self._selector):
            each.close()

    def _wake(self) -> None:
        with log.suppress(OSError):  # if the pair is full, the thread is about to wake anyway
            self._button.send(b"!")

    def _serve(self) -> None:
        while not self._is_closed:
            first = next(iter(self._strangers.values()), None)
            due = set(self._strangers)
            for key, _ in self._selector.select(None if first is None else first - time.monotonic()):
                if key.fileobj is self._server:
                    self._on_connection()
                elif key.fileobj is self._alarm:
                    self._alarm.recv(65536)
                    due |= self._clients
                elif key.data in self._clients:
                    self._read(key.data)
                    due.add(key.data)
            for client in due & self._clients:
                self._write(client)
        for client in list(self._clients):
            self._drop(client)

    def _on_connection(self) -> None:
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        if self._strangers and (len(self._strangers) >= MOST_STRANGERS or len(self._clients) >= room):
            self._drop(next(iter(self._strangers)))
        with log.suppress(OSError):
            connection = self._server.accept()[0]
            if len(self._clients) >= room:
                connection.close()
                return
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = _Client(connection, self._accept(self._wake))
            self._clients.add(client)
            self._strangers[client] = time.monotonic() + GREETING_SECONDS
            self._selector.register(connection, selectors.EVENT_READ, client)
            self._write(client)

    def _read(self, client: _Client) -> None:
        try:
            data = client.socket.recv(65536)
            client.peer.receive(data)
        except BlockingIOError:
            return
        except OSError:
            log.ignored()
            data = b""
        if not data:
            self._drop(client)

    def _write(self, client: _Client) -> None:
        if client.peer.admitted:
            self._strangers.pop(client, None)
        elif time.monotonic() >= self._strangers[client]:
            client.peer.close()
        try:
            # Only the latest state is taken, so a slow peer costs no memory and delays no other.
            while unsent := client.unsent or b"".join(client.peer.outgoing()):
                client.unsent = unsent
                client.unsent = unsent[client.socket.send(unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:
            log.ignored()
            client.peer.close()
        if client.peer.closed:
            self._drop(client)
        else:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.unsent else 0)
            self._selector.modify(client.socket, events, client)

    def _drop(self, client: _Client) -> None:
        self._strangers.pop(client, None)
        self._clients.discard(client)
        self._selector.unregister(client.socket)
        client.socket.close()
        client.peer.close()
