"""What the supervisor needs from the command that it supervises."""

import abc

from ..core.outcome import CommandEnd
from ..links.ranks import RankConnection
from ..processes.proc import Process


class Workload(abc.ABC):
    """It tells its supervisor of attempts and workers. Unless a method says so, the lock is not held."""

    @abc.abstractmethod
    def offspring(self) -> list[Process]:
        """The workers and whatever they have started. A drain waits for these, and kills what is left."""

    @abc.abstractmethod
    def command_end(self) -> CommandEnd:
        """The lock is held."""

    def message_kinds(self) -> tuple[type, ...]:
        """The messages of launchers that may arrive on the ranks' socket."""
        return ()

    def on_message(self, connection: RankConnection, message: object) -> None:
        """Sees each message on the ranks' socket first, and so can adopt its sender."""
        return

    def on_termination(self) -> None:
        """A signal handler calls this, so it takes no lock."""
        return

    def on_loss(self) -> None:
        """The survivors of a loss begin to save, and must not be killed. The lock is held."""
        return

    def before_drain(self) -> None:
        """No rank has been told yet, and workers can still be added."""
        return

    def after_drain(self) -> None:
        """The ranks are gone. Unless the supervisor is terminating, this pod stays."""
        return

    def close(self, closing_line: str | None) -> bool:
        """Ends whatever still writes to the log. Returns whether that has printed the line as its last."""
        return False
