"""Our srun. In a script that has a keeper it tells the keeper when the job must stop; else it acts itself."""

import os
import signal
import sys
import time

from ... import console, log, variables, waiting
from . import ending, environment, script, srun_line
from .control import Control, job_id
from .journal import Journal
from .lifecycle import Lifecycle
from .step import Step

# A task shows its parent at once, unless its container's image has to be unpacked first.
_PATIENCE, _CONTAINER_PATIENCE = 10.0, 600.0
_HELD_SECONDS = 5.0
STAY_SECONDS = "120"  # Slurm sends no replacement, but a launcher may restart its own ranks.


def main(words: list[str], environ: dict[str, str]) -> int:
    program = environment.real_program("srun", environ)
    if not program:
        os.write(2, b"srun: command not found\n")
        return 127
    try:
        srun = _Srun(program, srun_line.wrap(words, environ, program), environ)
    except Exception as error:
        log.ignored()
        why = str(error) if isinstance(error, srun_line.AsStock) else f"our srun cannot start ({error!r})"
        if why:
            console.say(f"not protected: {why}; running as stock")
        environment.become([program, *words], environment.stock(environ))
    return srun.run()


class _Srun:
    def __init__(self, program: str, wrapped: srun_line.Wrapped, environ: dict[str, str]) -> None:
        self._words, self._environ = [program, *wrapped.words], environ
        control, job = Control(environ), job_id(environ)
        kept, _, keeper = environ.get(variables.KEEPER, "").partition(" ")
        self._keeper = int(keeper) if kept == environ.get("SLURM_JOB_ID") else None
        self._lifecycle = Lifecycle(job, environ, control) if job and not self._keeper else None
        if self._lifecycle:
            self._begin(self._lifecycle)
        environ.setdefault(variables.RUN_ID, os.urandom(16).hex())
        environ.setdefault(variables.LINK_SECRET, os.urandom(16).hex())
        environ.setdefault(variables.STAY_TIMEOUT, STAY_SECONDS)
        path = environ.get(variables.JOURNAL) if self._keeper else None
        journal = self._lifecycle.journal if self._lifecycle else Journal(path)
        patience = _CONTAINER_PATIENCE if wrapped.in_container else _PATIENCE
        self._step = Step(environ, control, journal, "", patience)
        self._for_tasks = environment.settings(environ) | {variables.STEP_PORT: str(self._step.link.port)}
        if not wrapped.in_container:
            self._for_tasks[variables.PYTHON] = sys.executable
        self._is_held = self._has_told = self._has_aborted = False

    def run(self) -> int:
        step = self._step
        for number in (signal.SIGTERM, signal.SIGINT, script.HELD_SIGNAL):
            signal.signal(number, self._on_signal)
        environ = environment.stock(self._environ) | {
            variables.FOR_TASKS: environment.exports(self._for_tasks)
        }
        # Apart, because SIGTERM or Ctrl-C makes Slurm's srun kill the step.
        code = step.run(self._words, environ, self._on_tick, is_apart=True)
        end = step.record_end()
        # Training that someone else has stopped ends the job. A script may stop its own step and go on.
        is_cut_short = end and end.outcome in ("interrupted", "timed-out") and not step.stopped_by
        if not (step.clock.cause or (code and is_cut_short)):
            return code
        if self._keeper:
            self._tell_keeper()
            waiting.until(lambda: self._is_held, time.monotonic() + _HELD_SECONDS)
        elif self._lifecycle and code:
            code = self._lifecycle.end(code, step.clock.cause or "SIGTERM")
            if self._lifecycle.job and self._lifecycle.job.batch_flag:
                script.end_above(int(self._environ.get("SLURM_TASK_PID") or 0))
        return code

    def _begin(self, lifecycle: Lifecycle) -> None:
        """In a batch job, each step of each start belongs to one run."""
        environ, submission = self._environ, lifecycle.submission()
        run = lifecycle.history.run
        if lifecycle.job and lifecycle.job.batch_flag:
            environ.setdefault(
                variables.RUN_ID, run.run_id if run and run.submission == submission else submission
            )
            environ[variables.JOB] = submission
        lifecycle.begin(submission, environ.get(variables.RUN_ID, ""))

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self._step.stopped_by:
            self._abort()
        self._is_held |= number == script.HELD_SIGNAL
        self._step.stop("SIGINT" if number == signal.SIGINT else "SIGTERM")

    def _on_tick(self) -> None:
        step = self._step
        if step.clock.cause:
            self._tell_keeper()
        if (step.stopped_by or step.clock.cause) and not (step.link.has_all or step.link.protected):
            self._abort()  # The step is still starting, or runs as stock.

    def _abort(self) -> None:
        if self._step.child and not self._has_aborted:
            self._has_aborted = True
            self._step.child.terminate()

    def _tell_keeper(self) -> None:
        if self._keeper and not (self._has_told or self._is_held):
            self._has_told = True
            is_limit = self._step.clock.cause == ending.TIME_LIMIT
            with log.suppress(OSError):
                os.kill(self._keeper, signal.SIGALRM if is_limit else signal.SIGTERM)
