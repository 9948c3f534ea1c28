"""Watches the step after each save and after a resume. A drain stays for that step if there is time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..checkpoints import witness
from ..checkpoints.next_step import NextStep
from ..checkpoints.state.training import TrainingState
from ..checkpoints.witness import Witness
from ..client import RankClient
from ..errors import describe
from ..wrapping import Hooks

_EXIT_SECONDS = 3.0  # of a drain, which the script's `finally` and Python's exit need


class EvaluationCut(BaseException):
    """Ends an evaluation in a drain. The resumed run does it in full."""


class Witnessing:
    def __init__(
        self,
        client: RankClient,
        install: Callable[[NextStep, Hooks], None],
        then: Callable[[Witness | None, str], None],
    ) -> None:
        """`then` gets each witness, or why there is none."""
        self._client, self._install, self._then = client, install, then
        self.step: NextStep | None = None
        self._hooks = Hooks()
        self._folders: list[Path] = []
        self._first: tuple[float, int] | None = None  # the time and the step of this start's first update

    def watch(self, state: TrainingState, folder: Path | None = None) -> None:
        """The witness goes into that checkpoint's folder."""
        self.end_early()
        self._folders += [folder] if folder else []
        if self.step is None:
            self.step = NextStep(state, self._end, self._guard)
            self._install(self.step, self._hooks)

    def end_early(self) -> None:
        """Lightning can validate and save in the middle of a step. Every run then ends its witness there."""
        if self.step and self.step.has_begun:
            self.step.end()

    def close(self) -> None:
        self.step, self._folders = None, []
        self._hooks.close()

    def note_update(self, step: int) -> None:
        self._first = self._first or (time.monotonic(), step)

    def stay(self, name: str, step: int) -> bool:
        """Whether all ranks go on to the next step, in a drain that has saved. Its deadline holds."""
        began, first = self._first or (0.0, step)
        left = self._client.deadline - time.monotonic() - _EXIT_SECONDS
        has_time = self.step is not None and (time.monotonic() - began) / max(1, step - first) < left / 2
        if self._client.exchange(name, str(has_time), max(0.0, left / 2)) != ("True",):
            return False
        timer = threading.Timer(self._client.deadline - time.monotonic() - _EXIT_SECONDS, self._give_up)
        timer.daemon = True
        timer.start()
        return True

    def _give_up(self) -> None:
        if not self._client.ending:
            self._client.exit_now()

    def _end(self, found: Witness | None, why: str = "") -> None:
        folders = self._folders
        self.close()
        for folder in folders if found else ():
            witness.write(folder, self._client.rank, found)  # type: ignore[arg-type]
        self._then(found, why)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.step:
                self._end(None, f"hyperpod-graceful raised {describe(error)}")
