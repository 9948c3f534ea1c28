"""How the two ends of a job link prove to each other that they have the job's secret, without sending it.

The hub sends a nonce, the spoke its proof and a nonce of its own, and only then the hub its proof. So a
stranger who connects learns nothing from which to guess the secret.
"""

import functools
import os
import socket
import zlib
from collections.abc import Iterator

from ..protocol import codec
from ..protocol.peer_link import Greeting

OTHER_RELEASE = "it runs another release of hyperpod-graceful"

_PATCH = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Handshake:
    """One end's side of one connection."""

    def __init__(self, secret: str, is_hub: bool) -> None:
        self._secret, self._is_hub, self._nonce = secret, is_hub, os.urandom(16).hex()

    def greeting(self, theirs: Greeting | None = None) -> Greeting:
        """It holds our proof once we have their nonce."""
        return Greeting(release(), self._nonce, self._proof(self._is_hub, theirs.nonce) if theirs else "")

    def is_proven(self, theirs: Greeting) -> bool:
        import hmac

        return hmac.compare_digest(theirs.proof.encode(), self._proof(not self._is_hub, self._nonce).encode())

    def _proof(self, by_hub: bool, nonce: str) -> str:
        import hmac  # It loads OpenSSL, which a job of one node never needs.

        text = f"{'hub' if by_hub else 'spoke'} {nonce}"
        return hmac.digest(os.fsencode(self._secret), text.encode(), "sha256").hex()


def greet_hub(connection: socket.socket, lines: Iterator[bytes], secret: str) -> str | None:
    """The connecting end's whole handshake. Returns why it has failed. Raises OSError or ValueError."""
    handshake, challenge = Handshake(secret, is_hub=False), codec.decode(Greeting, next(lines, b""))
    connection.sendall(codec.encode_line(handshake.greeting(challenge)), socket.MSG_NOSIGNAL)
    if challenge.release != release():
        return OTHER_RELEASE
    is_proven = (answer := next(lines, None)) and handshake.is_proven(codec.decode(Greeting, answer))
    return None if is_proven else "its secret or its run id is not ours"


@functools.cache
def release() -> str:
    """A checksum of the patch's source. Ranks of two releases may not mean the same by what they exchange."""
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(_PATCH) for name in names)
    checksum = 0
    for path in sorted(path for path in paths if path.endswith(".py")):
        with open(path, "rb") as file:
            checksum = zlib.crc32(file.read(), checksum)
    return f"{checksum:08x}"
