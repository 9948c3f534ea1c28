"""The keeper: the first process of a job from our `sbatch`. It runs the script, and decides the job's end."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time

from ... import console, variables
from . import ending, environment, script
from .control import Control, job_id
from .lifecycle import Lifecycle
from .srun import STAY_SECONDS
from .step import Step

_LAST_SECOND = 1.0  # Of the two before Slurm's SIGKILL, the other is for the requeue.


def main(words: list[str], environ: dict[str, str]) -> int:
    """`words` are the submitted file, the number of our lines in it, and the script's arguments."""
    if not words:
        return 0  # That file asks whether we can run on this node.
    submitted, ours, *arguments = words
    with open(submitted, "rb") as file:
        text = file.read().split(b"\n", int(ours))[-1]
    with contextlib.ExitStack() as stack:
        try:
            folder = tempfile.mkdtemp(prefix="hyperpod-graceful-")
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            path = os.path.join(folder, "slurm_script")
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
                file.write(text)
            keeper = _Keeper(environ | {variables.STATE: folder})
        except Exception as error:
            console.say(f"not protected: our keeper cannot start ({error!r}); running as stock")
        else:
            return keeper.run([*script.interpreter(text), path, *arguments])
    line = script.as_stock(text, int(ours))
    return environment.become(["/bin/bash", "-c", line, submitted, *arguments], environment.stock(environ))


class _Keeper:
    def __init__(self, environ: dict[str, str]) -> None:
        for name in ("SLURM_STEP_ID", "SLURM_STEPID"):  # They are those of a step that has called sbatch.
            environ.pop(name, None)
        if index := environ.get("SLURM_ARRAY_TASK_ID"):
            for name in (variables.RUN_ID, variables.JOB):
                environ[name] += f"/{index}"
        environ.setdefault(variables.LINK_SECRET, os.urandom(16).hex())
        environ.setdefault(variables.STAY_TIMEOUT, STAY_SECONDS)
        self._environ, self._job, self._control = environ, job_id(environ) or "", Control(environ)
        self._lifecycle = Lifecycle(self._job, environ, self._control)
        self._step = Step(environ, self._control, self._lifecycle.journal, "127.0.0.1", 0.0)

    def run(self, command: list[str]) -> int:
        environ, lifecycle, step = self._environ, self._lifecycle, self._step
        if end := lifecycle.skip_if_surplus(environ[variables.JOB]):
            console.say(f"job {self._job} has ended already, as {end.outcome}, so this start does nothing")
            return end.exit
        signal.signal(signal.SIGALRM, lambda *_: step.stop(ending.TIME_LIMIT))  # It comes from our srun.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: step.stop(signal.Signals(number).name))
        if not self._control.program:
            console.say("warning: this node has no scontrol, so the job is not requeued at its time limit")
        lifecycle.begin(environ[variables.JOB], environ[variables.RUN_ID])
        added = {
            variables.KEEPER: f"{environ.get('SLURM_JOB_ID')} {os.getpid()}",
            variables.JOURNAL: lifecycle.journal.path or "",
            variables.SLURM_STEP: variables.BATCH,
            variables.STEP_PORT: str(step.link.port),
            variables.PARENT: variables.ALWAYS,
            variables.PYTHON: sys.executable,
            variables.SRUN_PYTHON: sys.executable,
        }
        launch = ["/bin/sh", os.path.join(environment.PATCH, "launch.sh"), *command]
        code = step.run(launch, environment.for_script(environ) | added, self._give_up_in_time)
        step.record_end()
        return lifecycle.end(code, step.clock.cause or step.stopped_by or step.link.state.stop)

    def _give_up_in_time(self) -> None:
        child, kill_at = self._step.child, self._step.clock.kill_at
        if child and kill_at and time.time() >= kill_at + _LAST_SECOND:
            child.kill()
