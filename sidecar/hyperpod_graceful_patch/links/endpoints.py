"""Where the ranks reach the parent. It imports next to nothing, so that a command can start early."""

import _socket
import os

from .. import log, variables


class Endpoints:
    """The socket takes connections at once, and they wait until a RankServer serves it."""

    def __init__(self, run_id: str | None) -> None:
        """Raises OSError."""
        self._run_id = run_id or os.urandom(16).hex()
        self.name = f"hyperpod-graceful-{os.urandom(8).hex()}"
        self.stacks_file = _nameless_file(self.name)
        listener = _socket.socket(_socket.AF_UNIX)
        listener.bind("\0" + self.name)  # The socket is abstract, so it needs no disk.
        listener.listen(_socket.SOMAXCONN)
        self.listener = listener.detach()

    def variables(self, checkpoint: bool) -> dict[str, str]:
        return {
            variables.RANK_SOCKET: self.name,
            variables.STACKS: f"/proc/{os.getpid()}/fd/{self.stacks_file}",
            variables.RUN_ID: self._run_id,
            variables.CHECKPOINT: "auto" if checkpoint else "off",
        }


def _nameless_file(name: str) -> int:
    """The ranks open it through /proc, so nothing is left behind."""
    for folder in filter(None, [os.environ.get("TMPDIR"), "/tmp", "/dev/shm", "/var/tmp", "."]):
        with log.suppress(OSError):
            file = os.open(f"{folder}/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(f"{folder}/{name}")
            return file
    raise OSError("there is no folder for a temporary file")
