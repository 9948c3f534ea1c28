"""The patch's settings, as the injection or `run` put them in the environment."""

import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from . import variables


@dataclass(frozen=True)
class PatchConfig:
    drain_timeout: float
    drain_signal: signal.Signals
    gang: bool
    checkpoint: bool
    run_id: str | None
    pod: str
    state: str | None  # The folder that is shared with the entrypoint and the sidecar.
    record: str | None  # The file of the container's termination message.
    entrypoint: str | None  # The identity of launch.sh's process, if that has stayed above us.

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "PatchConfig":
        checkpoint = environ.get(variables.CHECKPOINT) == "auto"
        timeout = (
            variables.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT if checkpoint else variables.DEFAULT_DRAIN_TIMEOUT
        )
        return cls(
            drain_timeout=float(environ.get(variables.DRAIN_TIMEOUT, timeout)),
            drain_signal=signal.Signals[environ.get(variables.DRAIN_SIGNAL, "SIGTERM")],
            gang=checkpoint or environ.get(variables.GANG) == "true",
            checkpoint=checkpoint,
            run_id=environ.get(variables.RUN_ID) or None,
            pod=environ.get(variables.POD_NAME) or os.uname().nodename,
            state=environ.get(variables.STATE),
            record=environ.get(variables.RECORD),
            entrypoint=environ.get(variables.LAUNCHER),
        )
