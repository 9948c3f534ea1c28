import contextlib
import queue
import socket
import time

import pytest

from hyperpod_graceful_patch.hosts.command import listener
from hyperpod_graceful_patch.hosts.command.listener import Listener, RequestReader
from hyperpod_graceful_patch.links.job import LONGEST_LINE
from hyperpod_graceful_patch.links.job_hub import HubLink, PeerConnection
from hyperpod_graceful_patch.links.job_spoke import SpokeLink
from hyperpod_graceful_patch.protocol import codec, peer_link
from hyperpod_graceful_patch.protocol.peer_link import PeerState

HEAD = f"POST {peer_link.LINK_ROUTE} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def greeting(run="run", attempt="0/2"):
    return HEAD + chunk(codec.encode_line(PeerState(run, attempt, 1)))


@pytest.fixture
def port():
    hub = HubLink(2, PeerState("run", "0/2", 0), time.monotonic(), lambda _: None)
    hub.open()
    server = Listener(lambda wake: PeerConnection(lambda: hub, wake), 0, "127.0.0.1")
    yield server.port
    hub.close()
    server.close()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), 30)


def answer(connection):
    try:
        return connection.recv(12)
    except ConnectionResetError:  # The listener has hung up with our bytes unread.
        return b"HTTP/1.1 409"


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_request_is_read_wherever_its_pieces_end(size):
    request, reader = HEAD + chunk(b"one\r\n\r\n") + chunk(b"two\n" * 9), RequestReader()
    pieces = [request[start : start + size] for start in range(0, len(request), size)]
    assert b"".join(map(reader.feed, pieces)) == b"one\r\n\r\n" + b"two\n" * 9


def test_a_spokes_notice_reaches_the_hub_and_comes_back(port):
    heard = queue.SimpleQueue()
    state = PeerState("run", "0/2", 1, notice="it is leaving")
    spoke = SpokeLink(("127.0.0.1", port), state, time.monotonic(), heard.put, lambda: None)
    spoke.open()
    try:
        assert heard.get(timeout=30).notice == "it is leaving"
    finally:
        spoke.close()


@pytest.mark.parametrize(
    "sent",
    [
        greeting(run="another"),
        greeting(attempt="1/2"),
        b"GET / HTTP/1.1\r\n\r\n",
        b"POST " + b"x" * 2 * listener.LONGEST_HEAD,
        HEAD + b"zz\r\n",
        HEAD + b"-5\r\n",
        HEAD + chunk(b"not json\n"),
        HEAD + chunk(b"x" * (LONGEST_LINE + 1)),
    ],
    ids=["run", "attempt", "route", "long-head", "size", "negative-size", "json", "long-line"],
)
def test_anything_but_its_own_run_and_attempt_is_refused_at_once(port, monkeypatch, sent):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 600)
    with connect(port) as stranger, connect(port) as peer:
        with contextlib.suppress(ConnectionError):
            stranger.sendall(sent)
        assert answer(stranger) == b"HTTP/1.1 409"
        peer.sendall(greeting())
        assert answer(peer) == b"HTTP/1.1 200"


def test_a_silent_connection_is_dropped(port, monkeypatch):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 0.05)
    with connect(port) as silent:
        assert answer(silent) == b"HTTP/1.1 409"


def test_a_crowd_of_silent_connections_does_not_keep_a_peer_out(port, monkeypatch):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 600)
    monkeypatch.setattr(listener, "MOST_STRANGERS", 3)
    with contextlib.ExitStack() as stack:
        oldest, *_, peer = [stack.enter_context(connect(port)) for _ in range(4)]
        peer.sendall(greeting())
        assert (answer(peer), answer(oldest)) == (b"HTTP/1.1 200", b"HTTP/1.1 409")
