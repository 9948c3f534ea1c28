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
    checkpoint_on_failure: bool
    run_id: str | None
    pod: str
    state: str | None  # The folder that is shared with the hooks and the sidecar.
    record: str | None  # The file of the container's termination message.
    expects_agent: bool
    link_port: int | None
    link_secret: str | None
    stay_timeout: float
    timed_out_exit: int
    slurm_step: str | None

    @property
    def name(self) -> str:
        """How the other nodes speak of this one."""
        return self.pod if self.slurm_step else f"pod {self.pod}"

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "PatchConfig":
        checkpoint = environ.get(variables.CHECKPOINT) == "auto"
        timeout = (
            variables.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT if checkpoint else variables.DEFAULT_DRAIN_TIMEOUT
        )
        port = environ.get(variables.LINK_PORT, "")
        return cls(
            drain_timeout=float(environ.get(variables.DRAIN_TIMEOUT, timeout)),
            drain_signal=signal.Signals[environ.get(variables.DRAIN_SIGNAL, "SIGTERM")],
            gang=checkpoint or environ.get(variables.GANG) == "true",
            checkpoint=checkpoint,
            checkpoint_on_failure=checkpoint and environ.get(variables.CHECKPOINT_ON_FAILURE) == "true",
            run_id=environ.get(variables.RUN_ID) or None,
            pod=environ.get(variables.POD_NAME) or os.uname().nodename,
            state=environ.get(variables.STATE),
            record=environ.get(variables.RECORD),
            expects_agent=variables.PARENT not in environ,
            link_port=int(port) if port.isdecimal() and int(port) < 2**16 else None,
            link_secret=environ.get(variables.LINK_SECRET) or environ.get(variables.RUN_ID) or None,
            stay_timeout=float(environ.get(variables.STAY_TIMEOUT, variables.DEFAULT_STAY_TIMEOUT)),
            timed_out_exit=int(environ.get(variables.TIMED_OUT_EXIT, 124)),
            slurm_step=environ.get(variables.SLURM_STEP),
        )
