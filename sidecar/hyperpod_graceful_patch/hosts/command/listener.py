"""The job link's listener on node rank 0: as much HTTP as the link needs, with bounds on size and time."""

import contextlib
import resource
import selectors
import socket
import threading
import time
from collections.abc import Callable

from ...links.job_hub import PeerConnection
from ...protocol import peer_link

Accept = Callable[[Callable[[], None]], PeerConnection]

LONGEST_HEAD = 4096
GREETING_SECONDS = 5.0
MOST_STRANGERS = 256  # connections that have not been admitted yet; a newer one displaces the oldest
_SPARE_DESCRIPTORS = 256  # the ranks' connections must never run short
_REQUEST = f"POST {peer_link.LINK_ROUTE} ".encode()
_ADMITTED = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"
_REFUSED = b"HTTP/1.1 409 Conflict\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


class RequestReader:
    """Takes the link's one request in any pieces, and gives its body without the chunks' framing."""

    def __init__(self) -> None:
        self._unread, self._in_head, self._left_in_chunk = b"", True, 0

    def feed(self, data: bytes) -> bytes:
        """Raises ValueError for any other request, and at the body's end."""
        self._unread += data
        body = b""
        while self._unread:
            if self._left_in_chunk:
                piece, self._unread = self._unread[: self._left_in_chunk], self._unread[self._left_in_chunk :]
                body, self._left_in_chunk = body + piece, self._left_in_chunk - len(piece)
                continue
            text, found, rest = self._unread.partition(b"\r\n\r\n" if self._in_head else b"\r\n")
            if len(text) > LONGEST_HEAD:
                raise ValueError("the head is too long")
            if not found:
                break
            self._unread = rest
            if self._in_head and not text.startswith(_REQUEST):
                raise ValueError("this is not the job link's request")
            if text and not self._in_head:
                self._left_in_chunk = int(text, 16)
                if self._left_in_chunk <= 0:
                    raise ValueError("the body has ended")
            self._in_head = False
        return body


class _Client:
    def __init__(self, connection: socket.socket, peer: PeerConnection) -> None:
        self.socket, self.peer, self.reader = connection, peer, RequestReader()
        self.unsent = b""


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
        self._thread = threading.Thread(target=self._serve, name="hyperpod-graceful-listener", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed = True
        self._wake()
        self._thread.join()
        for each in (self._server, self._alarm, self._button, self._selector):
            each.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # if the pair is full, the thread is about to wake anyway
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
        with contextlib.suppress(OSError):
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

    def _read(self, client: _Client) -> None:
        try:
            data = client.socket.recv(65536)
            client.peer.receive(client.reader.feed(data))
        except BlockingIOError:
            return
        except (OSError, ValueError):
            data = b""
        if not data:
            self._drop(client)

    def _write(self, client: _Client) -> None:
        if client in self._strangers:
            if not client.peer.admitted:
                if client.peer.closed or time.monotonic() >= self._strangers[client]:
                    self._drop(client)
                return
            del self._strangers[client]
            client.unsent = _ADMITTED
        try:
            # Only the latest state is taken, so a slow peer costs no memory and delays no other.
            while unsent := client.unsent or b"".join(client.peer.outgoing()):
                client.unsent = unsent
                client.unsent = unsent[client.socket.send(unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:
            client.peer.close()
        if client.peer.closed:
            self._drop(client)
        else:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.unsent else 0)
            self._selector.modify(client.socket, events, client)

    def _drop(self, client: _Client) -> None:
        if self._strangers.pop(client, None):
            with contextlib.suppress(OSError):
                client.socket.send(_REFUSED, socket.MSG_NOSIGNAL)
        self._clients.discard(client)
        self._selector.unregister(client.socket)
        client.socket.close()
        client.peer.close()
