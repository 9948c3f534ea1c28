"""The patch's settings, as the injection or `run` put them in the environment."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass

from . import protocol


@dataclass(frozen=True)
class PatchConfig:
    drain_timeout: float
    drain_signal: signal.Signals
    gang: bool
    state: str | None  # the folder shared with the launcher and the sidecar
    record: str | None  # the container's termination message
    launcher: str | None

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "PatchConfig":
        return cls(
            drain_timeout=float(environ.get(protocol.DRAIN_TIMEOUT, protocol.DEFAULT_DRAIN_TIMEOUT)),
            drain_signal=signal.Signals[environ.get(protocol.DRAIN_SIGNAL, "SIGTERM")],
            gang=environ.get(protocol.GANG) == "true",
            state=environ.get(protocol.STATE),
            record=environ.get(protocol.RECORD),
            launcher=environ.get(protocol.LAUNCHER),
        )
