"""Asks Slurm about a job, and requeues it, through scontrol."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ... import log, variables

_ANSWER_SECONDS = 5.0
_RUNNING = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED")


@dataclass(frozen=True)
class Job:
    name: str = ""
    state: str = "RUNNING"
    reason: str = "None"
    restarts: int = 0
    may_requeue: bool = True
    batch_flag: int = 1  # 0 for an interactive job. It grows with each requeue that MaxBatchRequeue counts.
    submitted: int = 0  # A requeue renews it.
    began: int = 0
    ends: int = 0  # 0 if it has no limit.
    is_preempted: bool = False
    log: str = ""
    folder: str = ""
    partition: str = ""

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING


def job_id(environ: Mapping[str, str]) -> str | None:
    """An array's last element has the array's own number, which would mean all of its elements."""
    if environ.get("SLURM_ARRAY_JOB_ID") and environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    return environ.get("SLURM_JOB_ID") or None


def parse_job(text: str) -> Job | None:
    """A name or a path may hold anything, so a field counts only on the line that Slurm gives it."""

    def field(name: str, first: str = "", value: str = r"\S*") -> str:
        found = re.search(rf"^ *(?=(?:{first or name})=)(?:.*? )??{name}=({value})", text, re.MULTILINE)
        return found[1] if found else ""

    def number(name: str, first: str = "") -> int:
        return int(field(name, first, r"\d*") or 0)

    if not field("JobState"):
        return None
    began = number("StartTime")
    return Job(
        name=field("JobName", "JobId", ".*"),
        state=field("JobState"),
        reason=field("Reason", "JobState"),
        restarts=number("Restarts", "Requeue"),
        may_requeue=bool(number("Requeue")),
        batch_flag=number("BatchFlag", "Requeue"),
        submitted=number("SubmitTime"),
        began=began,
        ends=number("EndTime", "StartTime"),
        is_preempted=number("PreemptTime", "PreemptTime|PreemptEligibleTime") >= max(began, 1),
        log=field("StdOut", value=".*"),
        folder=field("WorkDir", value=".*"),
        partition=field("Partition"),
    )


class Control:
    """A question that Slurm does not answer gives None, or Slurm's default."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        path = os.pathsep.join(filter(None, [environ.get("PATH"), environ.get(variables.SLURM_BIN)]))
        self.program = shutil.which("scontrol", path=path)
        self._environ = {**environ, "SLURM_TIME_FORMAT": "%s"}

    def job(self, name: str) -> Job | None:
        return parse_job(self.ask("show", "job", name))

    def ask(self, *words: str) -> str:
        return self._run(*words)[1]

    @functools.cached_property
    def config(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+) *= (.*)$", self.ask("show", "config"), re.MULTILINE))

    @property
    def kill_wait(self) -> int:
        return self._setting("KillWait", 30)

    @property
    def most_requeues(self) -> int:
        """How often Slurm itself requeues a job that exits in its grace time. Before 24.05 it never did."""
        return self._setting("MaxBatchRequeue", 5) if self._setting("SLURM_VERSION", 0) >= 24 else 0

    def requeue(self, name: str, has_ended: bool) -> str | None:
        """Returns why it has failed. With `Incomplete`, Slurm skips a job that was just cancelled."""
        code, text = self._run("requeue", *([] if has_ended else ["Incomplete"]), name)
        return (text.strip() or f"scontrol exited with code {code}") if code else None

    def cancels_preempted_jobs(self, partition: str) -> bool:
        """Where a job's QOS decides, scontrol cannot say."""
        decides = self.config.get("PreemptType") == "preempt/partition_prio"
        return decides and bool(re.search(r"PreemptMode=\S*CANCEL", self.ask("show", "partition", partition)))

    def _setting(self, name: str, default: int) -> int:
        found = re.match(r"\d+", self.config.get(name, ""))
        return int(found[0]) if found else default

    def _run(self, *words: str) -> tuple[int, str]:
        if not self.program:
            return 127, "there is no scontrol on PATH"
        try:
            done = subprocess.run(
                [self.program, *words],
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_ANSWER_SECONDS,
                start_new_session=True,  # Slurm's signals for the job are not meant for it.
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            log.ignored()
            return 1, str(error)
        return done.returncode, os.fsdecode(done.stdout)
