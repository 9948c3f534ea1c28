"""Plays a pod on the job link."""

from hyperpod_graceful_patch.links.framing import read_lines
from hyperpod_graceful_patch.links.handshake import Handshake
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.peer_link import Greeting, JobState


def join(connection, secret, state):
    """Returns the hub's first JobState, or None if it hangs up."""
    lines = read_lines(connection.recv)
    challenge = codec.decode(Greeting, next(lines))
    connection.sendall(codec.encode_line(Handshake(secret, is_hub=False).greeting(challenge)))
    if next(lines, None) is None:
        return None
    connection.sendall(codec.encode_line(state))
    return next((codec.decode(JobState, line) for line in lines), None)
