"""What the parent needs from whatever runs the job. The defaults are those of a bare host."""

from collections.abc import Callable
from typing import Any

from ..core.outcome import Outcome
from ..protocol.records import OutcomeRecord
from ..protocol.sidecar_link import AgentState


class Platform:
    owes_outcome = False  # Whether even a command that never trains ends with a record and the closing line.

    def open(self, on_message: Callable[[Any], None]) -> None:
        """From now on `on_message` gets what the platform has to say, as messages of `sidecar_link`."""

    def going_for(self) -> float | None:
        """The seconds since the platform began to take this node away, if it has. SIGTERM may come later."""
        return None

    def report(self, state: AgentState) -> None:
        """Takes this node's whole state at each change. It must not block."""

    def write_record(self, record: OutcomeRecord) -> None:
        """Stores how this node has ended."""

    def end_entrypoint(self, outcome: Outcome, was_terminated: bool) -> None:
        """For a parent below the platform's own entrypoint: ends the scripts that stand in between."""
