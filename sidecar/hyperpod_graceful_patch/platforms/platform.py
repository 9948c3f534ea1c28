"""What the parent needs from whatever runs the job. The defaults are those of a bare host."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..core.attempt import Start
from ..core.outcome import Outcome
from ..protocol.records import OutcomeRecord
from ..protocol.sidecar_link import AgentState


class Platform:
    owes_outcome = False  # Whether even a command that never trains ends with a record and the closing line.
    is_whole_job = True  # The command's end completes the run, so a later job of that run begins anew.
    has_closing_line = True  # Otherwise the platform has the last word.

    def open(self, on_message: Callable[[Any], None]) -> None:
        """From now on `on_message` gets what the platform has to say, as messages of `sidecar_link`."""

    def going_for(self) -> float | None:
        """The seconds since the platform began to take this node away, if it has. SIGTERM may come later."""
        return None

    def deadline(self) -> float:
        """When a drain must have ended, by the monotonic clock, if the platform is known to kill us then."""
        return math.inf

    def report(self, state: AgentState) -> None:
        """Takes this node's whole state at each change. It must not block."""

    def before_last_drain(self, deadline: Callable[[], float]) -> None:
        """This node has been terminated. It may block until the deadline."""

    def write_record(self, record: OutcomeRecord) -> None:
        """Stores how this node has ended."""

    def close(self, command: int) -> None:
        """The parent is about to exit. `command` is the process group in which it started the command."""

    def end_entrypoint(self, outcome: Outcome, was_terminated: bool) -> None:
        """For a parent below the platform's own entrypoint: ends the scripts that stand in between."""

    # For a platform that starts the ranks itself, as tasks that have a parent each.

    def place(self, environ: Mapping[str, str], rank: int | None, world: int | None) -> Start | None:
        """This task's place among them, if they are the ones with which that rank trains."""
        return None

    def announce_hub(self, port: int) -> None:
        """The job link's hub listens here."""

    def hub_address(self) -> tuple[str, int]:
        """Its host is empty until the hub has been announced."""
        return "", 0

    def are_tasks_coming(self) -> bool:
        """Whether every task has a parent, or may be about to get one."""
        return False
