"""What the parent needs from whatever starts the ranks within the command."""

import abc
import signal
import time
from collections.abc import Sequence

from .. import waiting
from ..core.attempt import TRAIN, Attempt
from ..core.worker import Worker
from ..links.ranks import RankConnection
from ..processes import proc
from ..protocol.launcher_link import Leave, WorkerStatus
from ..supervisor.supervisor import Supervisor
from ..supervisor.workers import Poll

_SPAWN_SECONDS = 5.0


class Launcher(abc.ABC):
    """One training command. `release` and `restart` are called under the supervisor's lock."""

    questions: tuple[type, ...] = ()  # The messages of its own that it may send.
    is_resident = False  # It stays between attempts and after the last, and somebody else starts them.
    attempt: Attempt | None = None  # Its latest one, unless it is preparing another.
    was_signalled = False  # Somebody has told the launcher itself to end, so it must not start again.

    @abc.abstractmethod
    def on_message(self, connection: RankConnection, message: object) -> None:
        """Sees each message from below the parent, on that connection's own thread. None is its end."""

    @abc.abstractmethod
    def hold(self) -> None:
        """Keeps the launcher from killing ranks, and the scripts from going on, when a rank exits."""

    def release(self) -> None:
        """Lets them go on as usual."""
        return

    def restart(self) -> bool:
        """Returns False if it cannot start its ranks again, so that the whole command has to."""
        return False

    def on_termination(self) -> None:
        """A signal handler calls this, so it takes no lock."""
        return


class ConnectedLauncher(Launcher):
    """It has our hooks, which ask before each step that could hurt a drain. To hold it, we do not answer."""

    def __init__(self, supervisor: Supervisor, connection: RankConnection) -> None:
        self.pid, self.connection = connection.pid, connection  # Orders go out on this connection.
        self.is_connected, self.has_left = True, False
        self._supervisor = supervisor
        self._is_spawning = False
        self._codes: dict[int, int | None] = {}  # By pid, as the launcher has reported them.

    def on_message(self, connection: RankConnection, message: object) -> None:
        if message is None and connection is self.connection:
            self.is_connected = self._is_spawning = False
        elif message and connection.pid == self.pid:
            self._on_question(connection, message)

    def await_workers(self) -> None:
        waiting.until(lambda: not self._is_spawning, time.monotonic() + _SPAWN_SECONDS)

    def say_last(self, closing_line: str) -> bool:
        """Returns whether the launcher has ended its own output with the line."""
        return False

    def leave(self, seconds: float, restart: bool = False) -> None:
        self.has_left = True
        self.connection.send(Leave(restart, seconds))

    @abc.abstractmethod
    def _on_question(self, asker: RankConnection, question: object) -> None: ...

    def _adopt(self, workers: Sequence[WorkerStatus], stage: str = TRAIN, is_last_stage: bool = True) -> None:
        """The lock is held."""
        self._codes = {each.pid: each.code for each in workers}
        polls = {
            Worker(each.local_rank, each.pid, each.logs, each.rank): self._poll(each.pid) for each in workers
        }
        self._supervisor.add_workers(polls, stage, is_last_stage)
        self._is_spawning = False

    def _note_exits(self, workers: Sequence[WorkerStatus], first: int | None = None) -> None:
        with self._supervisor.lock:
            self._codes.update({each.pid: each.code for each in workers if each.code is not None})
            self._supervisor.workers.collect(first)

    def _poll(self, pid: int) -> Poll:
        codes, process = self._codes, proc.find(pid)

        def poll() -> int | None:
            if codes[pid] is not None or not process:
                return codes[pid]
            code = process.exit_code()  # A launcher that is held may reap nobody.
            is_unknowable = code is None and not self.is_connected and not process.alive()
            return -signal.SIGKILL if is_unknowable else code

        return poll
