"""The platform of a parent under Slurm: in each task of a step, and around the batch script."""

import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from typing import Any

from ... import console, log, variables
from ...config import PatchConfig
from ...core.attempt import Start
from ...core.outcome import Outcome
from ...protocol.records import OutcomeRecord
from ...protocol.sidecar_link import AgentState, Terminate
from ...protocol.step_link import TaskState
from .. import entrypoint
from ..platform import Platform
from ..state_folder import StateFolder
from . import recorder, script
from .control import job_id
from .task_link import TaskLink

_LOOPBACK = ("127.", "::1", "::ffff:127.")


def trains_with_others(task: int, tasks: int, rank: int | None, world: int | None, local: str | None) -> bool:
    """Whether a rank's process group spans the step's tasks. `local` is its LOCAL_WORLD_SIZE."""
    if not world or rank is None:
        return True
    each, rest = divmod(world, tasks)
    if rest or (local == str(world) and (each, rank) != (1, task)):
        return False
    return each == 1 or rank // each == task


class Task(Platform):
    is_whole_job = False  # More steps may follow, and jobs that share a run id are links of one chain.

    def __init__(self, config: PatchConfig) -> None:
        environ, self._config = os.environ, config
        self._is_batch = config.slurm_step == variables.BATCH
        self.has_closing_line = not self._is_batch
        self._folder = StateFolder(config.state)
        if self._is_batch:
            host, own = "127.0.0.1", TaskState(job_id(environ) or "", "0", 0, 1)
        else:
            place = int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"])
            host = environ["SLURM_LAUNCH_NODE_IPADDR"]
            own = TaskState(job_id(environ) or "", environ["SLURM_STEP_ID"], *place)
        self._link = TaskLink((host, int(environ[variables.STEP_PORT])), config.link_secret or "", own)
        self._has_warned = False

    def open(self, on_message: Callable[[Any], None]) -> None:
        self._folder.register()
        self._link.open(lambda cause: on_message(Terminate(cause)))

    def deadline(self) -> float:
        kill_at = self._link.step.kill_at
        return kill_at - time.time() + time.monotonic() if kill_at else math.inf

    def report(self, state: AgentState) -> None:
        if not (state.report and state.report.attempts):
            return
        attempt, protection = state.report.attempts[-1], state.report.protection
        is_protected = bool(protection and protection.by)
        self._link.tell(
            attempt=attempt if attempt.node_rank == 0 else recorder.of_loss(attempt),
            is_protected=is_protected,
        )
        if self._link.problem and not self._has_warned:
            self._has_warned = True
            host, port = self._link.address
            console.say(
                f"not protected: {self._config.name} cannot reach our srun at {host} port {port} "
                f"({self._link.problem}), so it cannot save ahead of the time limit"
            )

    def before_last_drain(self, deadline: Callable[[], float]) -> None:
        self._link.tell(is_stopping=True)
        if self._is_batch:
            script.end_steps(deadline)

    def write_record(self, record: OutcomeRecord) -> None:
        self._link.tell(record=record)

    def close(self, command: int) -> None:
        if self._is_batch:
            latest = time.monotonic() + self._config.drain_timeout
            script.end_steps(lambda: min(latest, self.deadline()))
        self._link.close()
        # Slurm ends what a task leaves behind, but proctrack/pgid does not know of the command's group.
        with log.suppress(OSError):
            os.killpg(command, signal.SIGKILL)

    def end_entrypoint(self, outcome: Outcome, was_terminated: bool) -> None:
        entrypoint.end(self._folder, outcome, was_terminated, expects_agent=False)

    def place(self, environ: Mapping[str, str], rank: int | None, world: int | None) -> Start | None:
        task, tasks = self._link.own.task, self._link.own.tasks
        if tasks > 1 and trains_with_others(task, tasks, rank, world, environ.get("LOCAL_WORLD_SIZE")):
            return Start(0, tasks, task, is_of_tasks=True)
        self._link.tell(is_apart=True)
        return None

    def announce_hub(self, port: int) -> None:
        self._link.tell(hub_port=port)

    def hub_address(self) -> tuple[str, int]:
        step = self._link.step
        is_beside_srun = step.hub_host.startswith(_LOOPBACK)
        return self._link.address[0] if is_beside_srun else step.hub_host, step.hub_port

    def are_tasks_coming(self) -> bool:
        return self._link.step.expects_all and not self._link.problem
