"""Watches a job from within, and says when Slurm is ending it or its time limit is near."""

import math
import time
from collections.abc import Mapping, Sequence

from ... import variables
from ...config import PatchConfig
from ...protocol.records import Checkpoint
from . import ending
from .control import Control, Job
from .margin import margin

_POLL_SECONDS = 60.0  # The limit can be changed, and a preemption does not signal a batch script.
_STOPPING_POLL_SECONDS = 5.0
_WARNING_EARLY_SECONDS = 60.0  # Slurm may send the signal of --signal this much too early.
_BEFORE_KILL_SECONDS = 2.0


class Clock:
    def __init__(self, control: Control, environ: Mapping[str, str]) -> None:
        self.cause: str | None = None  # Why the whole job must stop.
        self.kill_at: float | None = None  # By the wall clock.
        self._control, self._drain_timeout = control, PatchConfig.read(environ).drain_timeout
        self._restarts = int(environ.get("SLURM_RESTART_COUNT") or 0)
        self._warning = environ.get(variables.WARNING_SECONDS)
        self._job: Job | None = None
        self._asked_at = -math.inf

    def ask(self, job_id: str, signalled_at: float | None = None) -> None:
        """`signalled_at` is when SIGTERM came, by the wall clock, if that is why we ask."""
        now, self._asked_at = time.time(), time.monotonic()
        job = self._job = self._control.job(job_id) or self._job
        self.cause = self.cause or ending.slurms_cause(job, self._restarts)
        if job and not job.is_running:
            killed = (signalled_at or now) + self._control.kill_wait
            self.kill_at = self.kill_at or killed - _BEFORE_KILL_SECONDS
        elif job and job.ends and signalled_at and self._warning:
            is_warning = job.ends - now <= float(self._warning) + _WARNING_EARLY_SECONDS
            self.cause = self.cause or (ending.TIME_LIMIT if is_warning else None)

    def tick(self, job_id: str, saves: Sequence[Checkpoint] | None, is_stopping: bool) -> None:
        """`saves` is None while a drain would keep nothing. Such work goes on until Slurm's own limit."""
        period = _STOPPING_POLL_SECONDS if is_stopping or self._job is None else _POLL_SECONDS
        if time.monotonic() - self._asked_at >= period or self._is_due(saves):
            self.ask(job_id)
        if self._is_due(saves):
            self.cause = ending.TIME_LIMIT

    def seconds_left(self) -> float:
        """For a drain that begins now."""
        return min(self._drain_timeout, (self.kill_at or math.inf) - time.time())

    def _is_due(self, saves: Sequence[Checkpoint] | None) -> bool:
        job = self._job
        if self.cause or saves is None or not (job and job.ends):
            return False
        return time.time() >= job.ends - margin(saves, job.ends - job.began, self._drain_timeout)
