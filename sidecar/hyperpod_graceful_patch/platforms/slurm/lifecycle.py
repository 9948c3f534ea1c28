"""One start of a job: its lines in the journal, its requeue and its closing line."""

import os
import time
from collections.abc import Mapping
from dataclasses import replace

from ... import console, log, variables
from ...core import losses
from ...core.outcome import Outcome
from ...protocol import journal as lines
from . import ending, journal
from .control import Control, Job
from .ending import Ending
from .journal import Journal

_RETRY_SECONDS = 20.0  # A busy controller may leave a question unanswered.


class Lifecycle:
    def __init__(self, job_id: str, environ: Mapping[str, str], control: Control) -> None:
        self._id, self._environ, self._control = job_id, environ, control
        self._number, self._began = int(environ.get("SLURM_RESTART_COUNT") or 0), time.monotonic()
        self.job = control.job(job_id)
        self._log = _log_of(self.job)
        folders = [os.path.dirname(self._log or ""), self.job.folder if self.job else "", os.getcwd()]
        folder = next((each for each in folders if os.access(each, os.W_OK)), None)
        self.journal = Journal(folder and os.path.join(folder, journal.file_name(job_id)))
        self.history = self.journal.history()

    def submission(self) -> str:
        """For a job that our `sbatch` has not named. It is the same for each step and each start."""
        run, first = self.history.run, f"{self._id}-{self.job.submitted if self.job else 0}"
        return run.submission if run and self._number else first

    def skip_if_surplus(self, submission: str) -> lines.End | None:
        """The job's end, if Slurm has added this start after it, as after a requeue within a grace time."""
        run = self.history.run
        end = self.history.final_end if run and run.submission == submission else None
        if not (end and self.job and self.job.batch_flag > end.batch_flag):
            return None
        self.journal.add(replace(end, batch_flag=self.job.batch_flag))  # The user's own requeue is to run.
        self.journal.flush()
        return end

    def begin(self, submission: str, run_id: str) -> None:
        run = self.history.run
        is_new = not run or run.submission != submission
        if is_new:
            self.journal.add(
                lines.Run(self._id, self.job.name if self.job else "", run_id, submission, self._log)
            )
        if is_new or not self.history.start(self._number):
            self.journal.add(
                lines.Start(self._number, time.time(), self._environ.get("SLURM_JOB_NODELIST", ""))
            )
            self.journal.flush()
            self.journal.link_from(journal.index(self._environ))

    def end(self, code: int, stop: str | None) -> int:
        """Returns the job's exit code. `stop` is why we have stopped the script, if we have."""
        job = self._ask()
        history = self.journal.history()
        start = history.start(self._number)
        step = start.steps[-1] if start and start.steps else None
        if step and step.failure and step.failure.summary in (losses.VANISHED, losses.SILENT):
            # The survivors end long before Slurm gives the node up, which would have requeued the job.
            stop = stop or ending.LOST_NODE
        if step and not code and (stop or step.outcome == "failed"):
            code = step.exit  # A script's last line often hides it.
        end = self._decide(code, stop, job, history.idle_requeues(self._number))
        if step and step.outcome != "completed" and (end.cause or step.outcome == "failed"):
            end = replace(end, detail=f"{step.detail}; {end.detail}" if end.cause else step.detail)
        if end.outcome == "requeued":
            self._keep_log()
        self._note(end, job)
        if end.needs_requeue and (why := self._requeue(job)):
            job = self._ask()
            end = self._decide(code, stop, job, 0)
            if end.needs_requeue:
                end = replace(end, outcome="interrupted", detail=f"stopped by {end.cause}; no requeue: {why}")
            self._note(end, job)
        seconds = round(time.monotonic() - self._began, 1)
        console.say(f"job {self._id}: {Outcome(end.outcome, end.exit, end.detail).closing_line(seconds)}")
        return end.exit

    def _decide(self, code: int, stop: str | None, job: Job | None, idle_requeues: int) -> Ending:
        most_requeues = 0
        if job and job.is_preempted:  # Only a preemption needs Slurm's settings.
            most_requeues = self._control.most_requeues
            if self._control.cancels_preempted_jobs(job.partition):
                job = replace(job, may_requeue=False)
        return ending.decide(code, stop, job, self._number, idle_requeues, most_requeues)

    def _note(self, end: Ending, job: Job | None) -> None:
        flag = (job or self.job or Job()).batch_flag
        self.journal.add(lines.End(time.time(), end.outcome, end.exit, end.detail, end.cause, flag))
        self.journal.flush()

    def _ask(self) -> Job | None:
        deadline = time.monotonic() + _RETRY_SECONDS
        while (
            not (job := self._control.job(self._id)) and self._control.program and time.monotonic() < deadline
        ):
            time.sleep(1)
        return job

    def _requeue(self, job: Job | None) -> str | None:
        """Returns why it was not requeued. The limit itself may come between our look and our request."""
        for _ in range(2):
            why = self._control.requeue(self._id, has_ended=bool(job and not job.is_running))
            job = self._ask()
            cause = ending.slurms_cause(job, self._number)
            if cause == ending.REQUEUE or not (job or why):
                return None
            if job and not job.is_running and cause != ending.TIME_LIMIT:
                break
        return why or "Slurm has not taken the request"

    def _keep_log(self) -> None:
        """Unless it is told to append, Slurm empties the log at the next start."""
        mode = self._environ.get("SLURM_OPEN_MODE")
        if mode is None and variables.SLURM_BIN not in self._environ:
            mode = "a" if self._control.config.get("JobFileAppend", "0").lower() in ("1", "yes") else "t"
        if self._log and mode == "t":
            with log.suppress(OSError):
                os.rename(self._log, f"{self._log}.{self._number}")


def _log_of(job: Job | None) -> str | None:
    """scontrol does not expand every pattern in the name."""
    paths = [job.log if job else "", os.path.realpath("/proc/self/fd/1")]
    return next((each for each in paths if os.path.isfile(each)), None)
