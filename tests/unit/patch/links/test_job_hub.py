import json

import pytest

from hyperpod_graceful_patch.links.job_hub import HubLink, PeerConnection
from hyperpod_graceful_patch.protocol.peer_link import PeerState

STATE = {"run": "ours", "attempt": "0/2", "node": 1, "outsider": "it was stopped"}


@pytest.fixture
def hub():
    return HubLink(2, PeerState("ours", "0/2", 0), 0.0, lambda _: None)


def connect(hub, line):
    peer = PeerConnection(lambda: hub, lambda: None)
    peer.receive(line.encode() + b"\n")
    return peer


WRONG = [{"run": "theirs"}, {"attempt": "1/2"}, {"node": 2}, {"node": 0}, {"node": "x"}, {"hubId": "older"}]


@pytest.mark.parametrize("line", ["{", *(json.dumps({**STATE, **each}) for each in WRONG)])
def test_a_message_of_another_run_or_attempt_changes_nothing(hub, line):
    peer = connect(hub, line)
    assert (peer.admitted, peer.closed, hub.latest[0].broken) == (False, True, None)


def test_a_newer_connection_of_a_node_replaces_its_older_one_and_gets_the_latest_state_once(hub):
    older, newer = (connect(hub, json.dumps(STATE)) for _ in range(2))
    assert (older.closed, list(older.outgoing())) == (True, [])
    assert [json.loads(line)["broken"] for line in newer.outgoing()] == ["it was stopped"]
    assert (newer.closed, list(newer.outgoing())) == (False, [])
