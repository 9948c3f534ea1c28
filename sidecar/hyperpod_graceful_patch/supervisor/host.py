"""What the supervisor needs from whatever starts the ranks."""

import abc

from ..core.outcome import Outcome
from ..links.ranks import RankConnection
from ..processes.proc import Process


class Host(abc.ABC):
    """A host tells its Supervisor of attempts and workers, and runs the job link's listener."""

    message_kinds: tuple[type, ...] = ()  # The host's own messages that may arrive on the ranks' socket.
    can_drain_together = True
    # `final_outcome` may turn these off, for a command that never trained.
    writes_record = prints_closing_line = True
    # How many ranks the host starts, and how many the job asks for. The sidecar warns if they differ.
    ranks: int | None = None
    nproc_per_node: str | None = None

    @abc.abstractmethod
    def offspring(self) -> list[Process]:
        """The workers and whatever they have started. A drain waits for these, and kills what is left."""

    def on_message(self, connection: RankConnection, message: object) -> None:
        """Sees each message on the ranks' socket first, under the lock, and so can adopt its sender."""
        return

    def before_drain(self) -> None:
        """No rank has been told yet, and the host can still add workers. The lock is not held."""
        return

    def after_drain(self) -> None:
        """The ranks are gone. Unless the supervisor is terminating, this pod stays. The lock is not held."""
        return

    def final_outcome(self, outcome: Outcome) -> Outcome:
        """May correct the outcome that the attempts alone would give. The lock is held."""
        return outcome

    def close(self, seconds: float) -> None:
        """Ends whatever still writes to the log, so that the closing line is last. The lock is not held."""
        return
