import json
from dataclasses import replace

import pytest

from hyperpod_graceful_patch.links.handshake import Handshake
from hyperpod_graceful_patch.links.job_hub import HubLink, PeerConnection
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.peer_link import Greeting, PeerState

STATE = {"attempt": "0/2", "node": 1, "cannotSaveReason": "it was stopped"}
WRONG = [{"attempt": "1/2"}, {"node": 2}, {"node": 0}, {"node": "x"}, {"hubId": "older"}]


@pytest.fixture
def hub():
    return HubLink(2, PeerState("0/2", 0), 0.0, lambda _: None)


def proof_for(peer, secret="ours"):
    (challenge,) = peer.outgoing()
    return Handshake(secret, is_hub=False).greeting(codec.decode(Greeting, challenge))


def connect(hub, line, prove=proof_for):
    peer = PeerConnection("ours", lambda: hub, lambda: None)
    peer.receive(codec.encode_line(prove(peer)))
    next(peer.outgoing(), None)
    peer.receive(line.encode() + b"\n")
    return peer


def replayed(_):
    return proof_for(PeerConnection("ours", lambda: None, lambda: None))


STRANGERS = {
    "no proof": lambda _: PeerState("0/2", 1, notice="a stranger"),
    "an empty secret": lambda peer: proof_for(peer, ""),
    "another secret": lambda peer: proof_for(peer, "theirs"),
    "the proof of another connection": replayed,
    "another release": lambda peer: replace(proof_for(peer), release="other"),
}


@pytest.mark.parametrize("name", STRANGERS)
def test_a_stranger_neither_starts_a_drain_nor_displaces_a_peer(hub, name):
    real = connect(hub, json.dumps(STATE))
    stranger = connect(hub, json.dumps({**STATE, "notice": "a stranger"}), STRANGERS[name])
    assert (stranger.admitted, stranger.closed, real.closed) == (False, True, False)
    assert hub.latest[0].notice is None
    assert all(not codec.decode(Greeting, line).proof for line in stranger.outgoing())


@pytest.mark.parametrize("line", ["{", *(json.dumps({**STATE, **each}) for each in WRONG)])
def test_a_message_of_another_attempt_changes_nothing(hub, line):
    peer = connect(hub, line)
    assert (peer.admitted, peer.closed, hub.latest[0].broken) == (False, True, None)


def test_a_newer_connection_of_a_node_replaces_its_older_one_and_gets_the_latest_state_once(hub):
    older, newer = (connect(hub, json.dumps(STATE)) for _ in range(2))
    assert (older.closed, list(older.outgoing())) == (True, [])
    assert [json.loads(line)["broken"] for line in newer.outgoing()] == ["it was stopped"]
    assert (newer.closed, list(newer.outgoing())) == (False, [])
