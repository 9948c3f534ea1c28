"""What the host needs from whatever starts the ranks within the command."""

import abc

from ...core.attempt import Attempt
from ...links.ranks import RankConnection


class Launcher(abc.ABC):
    """One training command. Its methods are called under the supervisor's lock, except `hold`."""

    attempt: Attempt | None = None  # Its latest one, unless it is preparing another.
    was_signalled = False  # Somebody has told the launcher itself to end, so it must not start again.

    @abc.abstractmethod
    def on_message(self, connection: RankConnection, message: object) -> None: ...

    @abc.abstractmethod
    def hold(self) -> None:
        """Keeps the launcher from killing ranks, and the scripts from going on, when a rank exits."""

    @abc.abstractmethod
    def release(self) -> None:
        """Lets them go on as usual."""

    @abc.abstractmethod
    def restart(self) -> bool:
        """Returns False if it cannot start its ranks again, so that the whole command has to."""
