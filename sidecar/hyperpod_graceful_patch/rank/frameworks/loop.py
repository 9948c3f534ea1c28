"""A framework's training loop: the interface that each adapter fills in, and what they have in common."""

import abc
import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from ... import protocol
from ...core.agreement import Stage
from ...protocol import SaveRequest
from ..checkpoints import resuming, saving, search
from ..checkpoints.store import Save, Store
from ..member import INTERRUPTED, Member

_output_folders: list[Path] = []  # of the loops that this process has run


class TrainingLoop(abc.ABC):
    """An adapter calls `start`, then `safe_point` after each step, and in the end `finish` or `leave`."""

    framework: ClassVar[str]
    subfolder = ""  # of the output folder; the checkpoints are its subfolders

    def __init__(self, member: Member, output: str, rank: int, world: int) -> None:
        self.member, self.output = member, Path(os.path.abspath(output))
        self.active = False
        self.identity = search.Identity.of(self.framework, self.output, _output_folders)
        self.store = Store(self.identity, world, self.say) if rank == 0 else None
        self._place = (rank, world)
        self._name = f"loop-{len(_output_folders)}"
        self._saves_of_step: collections.Counter[int] = collections.Counter()
        self._resumed_from: resuming.Choice | None = None
        self._last: protocol.Checkpoint | None = None
        self._kept_since = time.monotonic()
        self._framework_error: BaseException | None = None
        _output_folders.append(self.output)

    # What an adapter provides. It is asked only when a save is due, so a step does not pay for it.

    @abc.abstractmethod
    def step(self) -> int:
        """How many steps have finished."""

    @abc.abstractmethod
    def can_save(self) -> bool:
        """Whether a checkpoint taken at this point resumes properly. All ranks must answer alike."""

    @abc.abstractmethod
    def at_last_step(self) -> bool: ...

    @abc.abstractmethod
    def plan(self, reason: str) -> Save:
        """Where a checkpoint that the script did not ask for goes."""

    @abc.abstractmethod
    def write(self, save: Save) -> None:
        """Writes it with the framework's own saving."""

    @abc.abstractmethod
    def tidy(self, save: Save, whole: bool) -> None:
        """Follows each save that finished. Only now may older checkpoints be deleted."""

    # What an adapter calls.

    @classmethod
    def left_alone(cls, member: Member, error: Exception) -> None:
        """Says why no loop could be made."""
        member.send(
            protocol.Risk(f"this {cls.framework} run will not save on preemption: {saving.describe(error)}")
        )

    def start(self) -> resuming.Choice | None:
        """Returns the checkpoint to resume from, if this run has one."""
        if self.member.stopping:
            self._stop()
        self.active = True
        self.member.enter(self.framework, *self._place, Stage.WARMING_UP)
        with self.guard():
            choice = resuming.choose(self.member, self.store, self._name, self.output, self.subfolder)
            self._resumed_from = choice
            return choice
        return None

    def before_first_update(self) -> None:
        """Until here a drain ends the rank at once, since there is nothing to save."""
        if self.active:
            self.member.reach()

    def safe_point(self, batch: int = 0) -> None:
        """Comes after a step, or after that batch of an evaluation. Raises SystemExit to stop."""
        while self.active and (due := self.member.reach(batch)):
            with self.guard():
                if not self.can_save():
                    return
                self._answer(due)
            # A drain that began during that save can use it, so this is a safe point once more.
            if batch:
                return

    def scheduled_save(self, save: Save, write: Callable[[], object]) -> None:
        """Runs a save of the script's own, and marks it."""
        called = []

        def write_once() -> None:
            called.append(True)
            self.call_framework(write)

        self._saves_of_step[save.step] += 1
        name = f"{self._name}/step-{save.step}/{self._saves_of_step[save.step]}"
        if not self.active:
            with self.member.rounds(name, saving.ROUNDS):
                pass  # so that the other ranks do not wait for this one
        else:
            with self.guard():
                try:
                    self._report(saving.save_together(self.member, self.store, name, save, write_once), [])
                    self.tidy(save, whole=True)
                except saving.NotSaved as problem:
                    self.say(f"{save.path} cannot be marked as whole, so it will not be resumed: {problem}")
                    if isinstance(problem, saving.Unmarked):
                        self.tidy(save, whole=False)
        if not called:
            write()

    def forget_last_save(self) -> None:
        """It is not enough to resume from exactly, so a drain at the same step saves again."""
        self._last = None

    def finish(self) -> None:
        if self.active:
            with self.guard():
                self.member.finish()
                if self.store:
                    self.store.finish()
        self.active = False

    def raised(self, error: BaseException) -> None:
        """The framework's loop has ended with an exception."""
        if self.active and self._resumed_from and self.member.warming_up and isinstance(error, Exception):
            self.say(resuming.advice_on_failure(self._resumed_from, self.member.world))
        self.leave(f"training raised {type(error).__name__}")

    def leave(self, why: str) -> None:
        if self.active:
            self.active = False
            self.member.leave(why)

    def say(self, text: str) -> None:
        self.member.send(protocol.Say(text))

    def warn(self, text: str, protected: bool = False) -> None:
        self.member.send(protocol.Risk(text, protected))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error in our own code ends the protection, and never the training."""
        try:
            yield
        except Exception as error:
            if error is self._framework_error:
                raise
            self.warn(
                f"saving on preemption is off after an error in hyperpod-graceful: {saving.describe(error)}"
            )
            self.leave("an error in hyperpod-graceful")

    def call_framework(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Its exceptions are the script's, so `guard` lets them through."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self._framework_error = error
            raise

    def _answer(self, due: list[SaveRequest]) -> None:
        self.member.take(due)
        draining = any(request.stop for request in due)
        stop = draining and not self.at_last_step()
        save = self.plan("drain" if stop else "end" if draining else "request")
        try:
            self._save_for(due, save)
        except saving.NotSaved as problem:
            self.say(f"step {save.step} was not saved to {save.path}: {problem}")
            self.member.decline([request for request in due if stop or not request.stop], str(problem))
        if stop:
            self._stop()

    def _save_for(self, due: list[SaveRequest], save: Save) -> None:
        name = f"save/{min(request.id for request in due)}"
        last = self._last if self._last and self._last.step == save.step else None
        mine = f"{save.step} {'saved' if last else 'unsaved'}"
        self.member.ending = save.reason == "drain" and last is not None
        answers = self.member.exchange(name, mine, None if self.member.stopping else saving.PATIENCE)
        if answers is None:
            raise saving.NotSaved(saving.why(self.member, answers))
        if any(not answer.startswith(f"{save.step} ") for answer in answers):
            raise saving.NotSaved("the ranks are at different steps")
        if last and answers == (mine,):
            self._report(dataclasses.replace(last, reason=save.reason), due)
            return
        self.member.ending = False
        checkpoint = saving.save_together(
            self.member, self.store, name, save, lambda: self.call_framework(self.write, save)
        )
        self._report(checkpoint, due)
        with self.guard():
            self.tidy(save, whole=True)

    def _report(self, checkpoint: protocol.Checkpoint, due: list[SaveRequest]) -> None:
        now = time.monotonic()
        kept = checkpoint.kept or max(0.0, now - checkpoint.seconds - self._kept_since)
        self._last, self._kept_since = dataclasses.replace(checkpoint, kept=kept), now
        self.member.send(protocol.Saved(self._last, tuple(request.id for request in due)))

    def _stop(self) -> NoReturn:
        self.active, self.member.ending = False, True
        raise SystemExit(INTERRUPTED)
