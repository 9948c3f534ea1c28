"""The patch's settings, as the injection or `run` put them in the environment."""

import os
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from . import protocol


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
        checkpoint = environ.get(protocol.CHECKPOINT) == "auto"
        timeout = protocol.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT if checkpoint else protocol.DEFAULT_DRAIN_TIMEOUT
        return cls(
            drain_timeout=float(environ.get(protocol.DRAIN_TIMEOUT, timeout)),
            drain_signal=signal.Signals[environ.get(protocol.DRAIN_SIGNAL, "SIGTERM")],
            gang=checkpoint or environ.get(protocol.GANG) == "true",
            checkpoint=checkpoint,
            run_id=environ.get(protocol.RUN_ID) or None,
            pod=environ.get(protocol.POD_NAME) or os.uname().nodename,
            state=environ.get(protocol.STATE),
            record=environ.get(protocol.RECORD),
            entrypoint=environ.get(protocol.LAUNCHER),
        )
