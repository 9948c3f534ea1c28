"""The platform in a pod: the sidecar, its mark that the pod is going, and the termination message."""

from collections.abc import Callable
from typing import Any

from ... import log
from ...config import PatchConfig
from ...core.outcome import Outcome
from ...core.report import record_bytes
from ...protocol import pod_files
from ...protocol.records import OutcomeRecord
from ...protocol.sidecar_link import AgentState, Terminate
from .. import entrypoint
from ..platform import Platform
from ..state_folder import StateFolder
from .sidecar import SidecarConnection


class Pod(Platform):
    owes_outcome = True

    def __init__(self, config: PatchConfig) -> None:
        self._config, self._folder, self._sidecar = config, StateFolder(config.state), SidecarConnection()

    def open(self, on_message: Callable[[Any], None]) -> None:
        self._folder.register()
        if self.going_for() is not None:  # The container has started in a pod that is being deleted.
            on_message(Terminate())
        if self._config.state:
            self._sidecar.open(self._config.state, on_message)

    def going_for(self) -> float | None:
        return self._folder.age(pod_files.POD_GOING)

    def report(self, state: AgentState) -> None:
        self._sidecar.send(state)

    def write_record(self, record: OutcomeRecord) -> None:
        with log.suppress(OSError), open(self._config.record or "", "wb") as file:
            file.write(record_bytes(record))

    def end_entrypoint(self, outcome: Outcome, was_terminated: bool) -> None:
        entrypoint.end(self._folder, outcome, was_terminated, self._config.expects_agent)
