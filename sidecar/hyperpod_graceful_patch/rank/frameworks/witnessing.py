"""Watches the step after each save and after a resume. A drain stays for that step if there is time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ... import log
from ..checkpoints import witness
from ..checkpoints.next_step import NextStep
from ..checkpoints.state.training import TrainingState
from ..checkpoints.witness import Witness
from ..client import RankClient
from ..errors import describe
from ..wrapping import Hooks

_EXIT_SECONDS = 3.0  # of a drain, which the script's `finally` and Python's exit need


class Witnessing:
    def __init__(
        self,
        client: RankClient,
        state: TrainingState,
        install: Callable[[NextStep, Hooks], None],
        then: Callable[[Witness | None, str], None],
    ) -> None:
        """`then` gets each witness, or why there is none."""
        self._client, self._state, self._install, self._then = client, state, install, then
        self.step: NextStep | None = None
        self._hooks = Hooks()
        self._folders: list[Path] = []
        self._first: tuple[float, int] | None = None  # the time and the step of this start's first update

    def watch(self, folder: Path | None) -> None:
        """The witness goes into that checkpoint's folder. With None it is the first step of a resume."""
        self.end_early()
        self._folders += [folder] if folder else []
        if self.step is None:
            self.step = NextStep(self._state, self._end, self._guard)
            self.step.is_after_resume = folder is None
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
        left = self._seconds_left()
        has_time = self.step is not None and (time.monotonic() - began) / max(1, step - first) < left / 2
        log.debug("the drain has %.1f seconds left; that is enough for a witness: %s", left, has_time)
        if self._client.exchange(name, str(has_time), max(0.0, left / 2)) != ("True",):
            return False
        timer = threading.Timer(self._seconds_left(), self._give_up)
        timer.daemon = True
        timer.start()
        return True

    def _seconds_left(self) -> float:
        return self._client.deadline - time.monotonic() - _EXIT_SECONDS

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
            log.ignored()
            if self.step:
                self._end(None, f"hyperpod-graceful raised {describe(error)}")
