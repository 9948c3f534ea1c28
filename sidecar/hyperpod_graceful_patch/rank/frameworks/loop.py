"""A training loop: the interface that each framework's adapter fills in, and what they have in common."""

import abc
import collections
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from ... import protocol, variables
from ...core.agreement import Stage
from ...protocol import SaveRequest
from ..checkpoints import resuming
from ..checkpoints.checking import Resume
from ..checkpoints.choosing import Choice, Wishes
from ..checkpoints.identity import Identity, digest
from ..checkpoints.markers import Marker
from ..checkpoints.saving import ROUNDS, NotSaved, Saver, tell_of_failure
from ..checkpoints.state import files, generators, loaders
from ..checkpoints.state.reader import Reader
from ..checkpoints.state.training import Stored, TrainingState
from ..checkpoints.store import Save, Store
from ..checkpoints.trace import Trace
from ..client import GAVE_UP, INTERRUPTED, NO_LINK, RankClient, save_name
from ..errors import describe
from ..process_group import collective_timeout
from ..timer import Timer, reason_for

_output_folders: list[Path] = []  # of the loops that this process has run


class TrainingLoop(abc.ABC):
    """An adapter calls `start`, then `safe_point` after each step, and in the end `finish` or `raised`."""

    framework: ClassVar[str]
    own_folder: ClassVar[str] = "hyperpod-graceful"  # in the output folder; it has a subfolder for each run
    saves_in_output: ClassVar[bool] = False  # whether the framework's checkpoints are folders directly in it

    def __init__(self, client: RankClient, output: str, rank: int, world: int) -> None:
        self.client, self.output = client, Path(os.path.abspath(output))
        self.identity = Identity.of(self.framework, self.output, _output_folders)
        subfolders = ("",) * self.saves_in_output + (f"{self.own_folder}/{digest(self.identity.run)}",)
        self.private = self.output / subfolders[-1]
        self.store = Store(self.identity, self.output, subfolders, client.say) if rank == 0 else None
        self.active = False
        self.keeps_state = False  # whether all ranks write state files
        self.state: TrainingState | None = None  # the adapter makes it once the script's start-up has run
        self.resume: Resume | None = None
        self.trace: Trace | None = None
        self._place = (rank, world)
        self._name = f"loop-{len(_output_folders)}"
        self._timer = Timer(client)
        self._saver = Saver(client, self.store, self.private)
        self._saves_of_step: collections.Counter[int] = collections.Counter()
        self._marking: threading.Thread | None = None
        self._last: protocol.Checkpoint | None = None
        self._last_at = time.monotonic()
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
    def capture(self, state: TrainingState, save: Save) -> Stored:
        """This rank's state file, for a checkpoint that the framework has just written."""

    @abc.abstractmethod
    def prune(self, save: Save, whole: bool) -> None:
        """Follows each save that finished. Only now may older checkpoints be deleted."""

    def obstacle(self, marker: Marker) -> str | None:
        """Why the framework could not load that checkpoint, if that is known without trying."""
        return None

    # What an adapter calls.

    @classmethod
    def left_alone(cls, client: RankClient, error: Exception) -> None:
        """Says why no loop could be made."""
        client.warn(f"this {cls.framework} run will not save on preemption: {describe(error)}")

    def start(self, scripts_choice: Any) -> Choice:
        """Finds the checkpoint to resume from, if this run has one."""
        client = self.client
        if client.stopping:
            self._stop()
        self.active = True
        if self.store:
            client.on_stop, client.before_exit = self.store.claim.take, self.store.claim.release
        client.enter(self.framework, *self._place, Stage.WARMING_UP)
        with self.guard():
            path = os.fspath(scripts_choice) if isinstance(scripts_choice, str | os.PathLike) else None
            wishes = Wishes(path, self.obstacle, only_requested=Trace.is_comparing())
            start = resuming.agree(client, self.store, self._name, self.output, wishes, collective_timeout())
            if start is None:
                if not client.stopping:
                    client.warn(f"{client.broken or NO_LINK}, so the script's own choice of checkpoint holds")
                return Choice()
            choice, self.keeps_state = start.choice, start.all_current
            if choice.state != files.VERSION or not start.all_current:
                choice = dataclasses.replace(choice, state=0)
            if choice.path:
                self.resume = Resume(client, choice, self._name)
                client.announce("training", choice.step)
            if folder := os.environ.get(variables.TRACE):
                self.trace = Trace(folder, *self._place, choice.step if choice.path else None)
            return choice
        return Choice()

    def reader(self, loader: Any, ahead: int) -> Reader:
        """Follows the place in a loader that the framework reads that many batches ahead."""
        if loaders.is_random_in_workers(loader):
            text = (
                "random choices in the DataLoader's workers cannot be restored, so a resume will not be exact"
            )
            self.client.warn(text, protected=True)
        return Reader(loader, ahead, self._notice)

    def before_first_update(self) -> None:
        """Until here a drain ends the rank at once, since there is nothing to save."""
        if self.active:
            self.client.at_safe_point()
            # A rank of version 0.2 would take a timed save for a requested one, and put it elsewhere.
            if self.store and self.state and self._timer.is_waiting:
                with self.guard():
                    self._timer.start(self.state.checkpoint_bytes())

    def safe_point(self, batch: int = 0) -> None:
        """Comes after a step, or after that batch of an evaluation. Raises SystemExit to stop."""
        if self.trace and not batch:
            self._follow_trace(self.trace)
        while self.active and (due := self.client.at_safe_point(batch)):
            with self.guard():
                if not self.can_save():
                    return
                self._answer(due)
            # A drain that began during that save can use it, so this is a safe point once more.
            if batch:
                return

    def scheduled_save(self, save: Save, write: Callable[[], object], seconds: float = 0.0) -> None:
        """Runs a save of the script's own, and marks it. `seconds` is what it has taken already."""
        began, called, problems = time.monotonic() - seconds, [], []

        def write_all(save: Save) -> None:
            called.append(True)
            self.call_framework(write)
            self._write_state(save)

        def report(save: Save, problem: str | None) -> None:
            problems.append((save, problem))
            if problem:
                self.client.say(
                    f"{save.path} cannot be marked as whole, so it will not be resumed: {problem}"
                )
            else:
                self._report(self._checkpoint(save, began), [])
            self._release_claim()

        self._saves_of_step[save.step] += 1
        name = f"{self._name}/step-{save.step}/{self._saves_of_step[save.step]}"
        if not self.active:
            with self.client.rounds(name, ROUNDS):
                pass  # so that the other ranks do not wait for this one
        else:
            with self.guard(), self._timer.held():
                self._marking = self._saver.mark(name, self._with_state(save), write_all, report)
                save, problem = problems[0] if problems else (save, NO_LINK)
                if not (problem and self.client.broken):
                    self.prune(save, whole=not problem)
        if not called:
            write()

    def end_epoch(self) -> None:
        """A resume from this step's checkpoint would repeat the epoch's end, so a drain saves anew."""
        if not self.at_last_step():
            self._last = None

    def finish(self) -> None:
        if self.trace and (self.trace.recording or self.trace.save_at):
            self.trace.end()
        if self.active:
            with self.guard():
                if self._marking:
                    self._marking.join(collective_timeout())
                self.client.finish()
                if self.store:
                    self.store.finish()
        self._end()

    def raised(self, error: BaseException) -> None:
        """The framework's loop has ended with an exception."""
        self.leave(f"training raised {type(error).__name__}")

    def leave(self, why: str) -> None:
        if self.active:
            self.client.leave(why)
        self._end()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error in our own code ends the protection, and never the training.

        Restoring is not guarded: training must not go on from a state that is half restored.
        """
        try:
            yield
        except Exception as error:
            if error is self._framework_error:
                raise
            self.client.warn(
                f"saving on preemption is off after an error in hyperpod-graceful: {describe(error)}"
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
        self.client.take(due)
        reason = reason_for(due)
        stop = reason == "drain" and not self.at_last_step()
        save = self.plan("end" if reason == "drain" and not stop else reason)
        try:
            with self._timer.saving():
                self._save_for(due, save)
        except NotSaved as problem:
            tell_of_failure(self.client, save.step, save.path, reason, str(problem))
            self.client.decline([request for request in due if stop or not request.stop], str(problem))
        self._release_claim()
        if stop:
            self._stop()

    def _save_for(self, due: list[SaveRequest], save: Save) -> None:
        client, name, began = self.client, save_name(due), time.monotonic()
        patience = None if client.stopping else collective_timeout()  # A drain has its own deadline.
        if self._marking:
            self._marking.join(client.patience())
        last = self._last if self._last and self._last.step == save.step else None
        mine = f"{save.step} {'saved' if last else 'unsaved'}"
        client.ending = save.reason == "drain" and last is not None
        answers = client.exchange(name, mine, patience)
        if answers is None:
            with client.rounds(name, ROUNDS):  # A rank that comes later must not start to save alone.
                raise NotSaved(client.broken or NO_LINK)
        if any(not answer.startswith(f"{save.step} ") for answer in answers):
            raise NotSaved(GAVE_UP if GAVE_UP in answers else "the ranks are at different steps")
        if last and answers == (mine,):
            self._report(dataclasses.replace(last, reason=save.reason), due)
            return
        client.ending = False
        with generators.preserved():
            save = self._saver.save(name, self._with_state(save), self._write_all)
            self._report(self._checkpoint(save, began), due)
            with self.guard():
                self.prune(save, whole=True)

    def _with_state(self, save: Save) -> Save:
        return dataclasses.replace(save, state=files.VERSION) if self.state else save

    def _write_all(self, save: Save) -> None:
        self.call_framework(self.write, save)
        self._write_state(save)

    def _write_state(self, save: Save) -> None:
        try:
            if self.state:
                files.write(save.folder, self.client.rank, self.capture(self.state, save))
        except Exception as error:
            raise NotSaved(describe(error)) from error
        if self.state and self.store:
            self.store.finite = self.state.finite

    def _checkpoint(self, save: Save, began: float) -> protocol.Checkpoint:
        seconds, kept = time.monotonic() - began, max(0.0, began - self._last_at)
        facts = (save.step, str(save.path), seconds, time.time(), save.reason, kept, self.identity.loop)
        return protocol.Checkpoint(*facts)

    def _report(self, checkpoint: protocol.Checkpoint, due: list[SaveRequest]) -> None:
        self._last, self._last_at = checkpoint, time.monotonic()
        self._timer.reset(checkpoint.seconds)
        self.client.send(protocol.Saved(checkpoint, tuple(request.id for request in due)))

    def _follow_trace(self, trace: Trace) -> None:
        step = self.step()
        if self.state and trace.is_new(step):
            trace.step(self.state.fingerprint(step, whole=True))
        if trace.wants_save(step) and self.can_save() and not self.at_last_step():
            self._last = None  # The script's own checkpoint of this step could be gone by the next start.
            self._answer([SaveRequest(Trace.REQUEST, stop=False)])
            trace.saved(step)
        elif trace.save_at and self.at_last_step():
            trace.end()

    def _notice(self, text: str, differs: bool) -> None:
        if differs and self.resume:
            self.resume.inexact(text)
        else:
            self.client.say(text)

    def _release_claim(self) -> None:
        if self.store and not self.client.stopping:
            self.store.claim.release()

    def _end(self) -> None:
        self.active = False
        self._timer.stop()
        if self.store:
            self.client.on_stop = lambda: None
            self.store.claim.release()

    def _stop(self) -> NoReturn:
        self.active, self.client.ending = False, True
        raise SystemExit(INTERRUPTED)
