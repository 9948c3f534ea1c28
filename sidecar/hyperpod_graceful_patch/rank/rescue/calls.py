"""Connections from rank to rank. They need no parent and no hub, since either may be what was lost."""

import hmac
import os
import pickle
import select
import socket
import struct
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ... import console, log, variables
from ..checkpoints.save_lock import this_host
from ..checkpoints.state.tensors import torch

_LENGTH = struct.Struct("!Q")
_KEY = 16  # bytes that each end shows the other
_GREETING_SECONDS = 2.0
_MOST_STRANGERS = 256
_MOST_READ = 2**20
_open: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


@dataclass(frozen=True)
class Entry:
    """One rank in the roster."""

    host: str
    port: int
    machine: str
    pod: str
    shard: int
    key: bytes  # Rank 0's is the job's.


class Channel:
    """It carries pickles, so it exists only once both ends have shown the job's key."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._pending = connection, bytearray()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)

    def receive(self, seconds: float | None) -> Any:
        """Raises OSError if the other end has gone, or stays silent for that long."""
        if seconds != self.socket.gettimeout():
            self.socket.settimeout(seconds)
        return pickle.loads(_read(self.socket, *_LENGTH.unpack(_read(self.socket, _LENGTH.size))))

    def is_readable(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def arrived(self) -> tuple[list[Any], bool]:
        """The whole messages that are here, and whether another has begun. Raises OSError after the last."""
        found, pending = [], self._pending
        if self.is_readable(0):
            if not (piece := self.socket.recv(_MOST_READ)):
                raise ConnectionError("the other rank has hung up")
            pending += piece
        while len(pending) >= _LENGTH.size:
            if len(pending) < (end := _LENGTH.size + _LENGTH.unpack_from(pending)[0]):
                break
            found.append(pickle.loads(pending[_LENGTH.size : end]))
            del pending[:end]
        return found, bool(pending)


class Switchboard:
    """`serve` gets each call on a thread of its own."""

    def __init__(self, is_one_pod: bool, serve: Callable[[Channel], None]) -> None:
        """Raises OSError."""
        both = not is_one_pod and socket.has_dualstack_ipv6()
        address, family = ("127.0.0.1" if is_one_pod else "", 0), socket.AF_INET6 if both else socket.AF_INET
        self._server = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=both)
        self._server.settimeout(None)  # The script may have set a default.
        self._host, self._serve = "127.0.0.1" if is_one_pod else _own_address(), serve
        self._strangers = threading.Semaphore(_MOST_STRANGERS)
        self.roster: list[Entry] = []
        _open.add(self._server)

    def join(self, rank: int, shard: int) -> None:
        """This is a collective."""
        pod, port = os.environ.get(variables.RANK_SOCKET, ""), self._server.getsockname()[1]
        mine = (self._host, port, this_host(), pod, shard, b"" if rank else os.urandom(2 * _KEY))
        found: list[Any] = [None] * torch().distributed.get_world_size()
        torch().distributed.all_gather_object(found, mine)
        self.roster = [Entry(*each) for each in found]
        console.start_thread("answering other ranks", self._accept)

    def host_of(self, rank: int) -> str:
        """A rank that reaches the master on loopback is on the master's machine."""
        host = self.roster[rank].host
        return (
            os.environ.get("MASTER_ADDR", host)
            if _is_loopback(host) and not _is_loopback(self._host)
            else host
        )

    def call(self, rank: int, seconds: float) -> Channel:
        """Raises OSError if that rank does not answer."""
        key = self.roster[0].key
        connection = socket.create_connection((self.host_of(rank), self.roster[rank].port), seconds)
        _open.add(connection)
        try:
            connection.sendall(key[:_KEY], socket.MSG_NOSIGNAL)
            if not hmac.compare_digest(_read(connection, _KEY), key[_KEY:]):
                raise ConnectionError("a stranger has answered")
        except OSError:
            connection.close()
            raise
        return Channel(connection)

    def close(self) -> None:
        with log.suppress(OSError), self._server:
            self._server.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while self._strangers.acquire() and self._server.fileno() >= 0:
            try:
                connection = self._server.accept()[0]
                _open.add(connection)
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # It was closed, or there are no descriptors left for now.
                self._strangers.release()
                time.sleep(0.1)

    def _answer(self, connection: socket.socket) -> None:
        key = self.roster[0].key
        with connection, log.suppress(OSError):
            try:
                connection.settimeout(_GREETING_SECONDS)
                is_ours = hmac.compare_digest(_read(connection, _KEY), key[:_KEY])
            finally:
                self._strangers.release()
            if is_ours:
                connection.sendall(key[_KEY:], socket.MSG_NOSIGNAL)
                self._serve(Channel(connection))


def neighbour(roster: list[Entry], rank: int) -> int:
    """The rank that keeps this one's notes: on the next machine, or else in the next pod."""
    for places in ([each.machine for each in roster], [each.pod for each in roster]):
        groups = defaultdict(list)
        for number, place in enumerate(places):
            groups[place].append(number)
        if len(groups) > 1:
            own, names = places[rank], list(groups)
            following = groups[names[(names.index(own) + 1) % len(names)]]
            return following[groups[own].index(rank) % len(following)]
    return (rank + 1) % len(roster)


def _read(connection: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := connection.recv(min(size, _MOST_READ))):
            raise ConnectionError("the other rank has hung up")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _own_address() -> str:
    """The one from which this rank reaches the master. Connecting a datagram socket sends nothing."""
    family, _, _, _, master = socket.getaddrinfo(os.environ.get("MASTER_ADDR") or socket.gethostname(), 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)
        return str(probe.getsockname()[0])


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host == "::1"


def _forget() -> None:
    """A DataLoader's worker that kept a copy would hide its rank's death."""
    for each in list(_open):
        each.close()


os.register_at_fork(after_in_child=_forget)
