"""The saves of a Trainer's loop: those that are asked for at a safe point, and the script's own."""

import abc
import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import log
from ...protocol import records
from ...protocol.rank_link import SaveRequest
from .. import trackers
from ..checkpoints import write_errors
from ..checkpoints.fingerprint import Measure
from ..checkpoints.saving import ROUNDS, NotSaved, Saver, tell_of_failure
from ..checkpoints.state import files, generators, norms, optimizers
from ..checkpoints.state.training import Stored
from ..checkpoints.store import Save
from ..checkpoints.trace import Trace
from ..client import GAVE_UP, NO_LINK, save_name
from ..errors import describe
from ..process_group import collective_timeout
from ..timer import reason_for
from .trainer_loop import TrainerLoop


class EvaluationCut(BaseException):
    """Ends an evaluation in a drain. The resumed run does it in full."""


class Saves(abc.ABC):
    def __init__(self, loop: TrainerLoop) -> None:
        self.loop, self.client, self.store, self.state = loop, loop.client, loop.store, loop.state
        self._saver = Saver(loop.client, loop.store, loop.private)
        self._saves_of_step: collections.Counter[int] = collections.Counter()
        self.last: records.Checkpoint | None = None  # It answers a request that comes in the same step.
        self._weights_before_evaluation: dict[str, Measure] | None = None  # until the ranks have compared
        self._saves_in_evaluation = True

    # What a framework provides. It is asked only when a save is due, so a step does not pay for it.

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
    def capture(self, save: Save) -> Stored:
        """This rank's state file, for a checkpoint that the framework has just written."""

    @abc.abstractmethod
    def prune(self, save: Save, whole: bool) -> None:
        """Follows each save that finished. Only now may older checkpoints be deleted."""

    @abc.abstractmethod
    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        """For a rehearsal: the state that a checkpoint written now would get from the script's hooks."""

    # What a framework calls.

    def start_trace(self) -> None:
        step = self.loop.resume.choice.step if self.loop.resume else None
        with self.loop.guard():
            self.loop.start_trace(step, lambda folder: self.state.everything() | self.saved_by_script(folder))

    def safe_point(self, batch: int = 0) -> None:
        """Comes after a step, or after that batch of an evaluation. Raises SystemExit to stop."""
        loop = self.loop
        if loop.trace and not batch:
            self._follow_trace(loop.trace)
        # A drain that begins during a save can use that save, so after one this is a safe point once more.
        while loop.active and (due := self.client.at_safe_point(batch)):
            with loop.guard():
                if not self.can_save() or (batch and not self._has_trained_weights(due)):
                    log.debug("%s must wait for a later safe point", due)
                    return
                self._answer(due)
            if batch and loop.is_leaving:
                raise EvaluationCut
            if batch:
                return

    def before_evaluation(self) -> None:
        self.loop.witnessing.end_early()
        if self.loop.resume:
            self.loop.resume.before_evaluation()
        self._weights_before_evaluation = norms.measure(self.state.trained())

    def after_epoch(self) -> None:
        """A resume from this step's checkpoint would repeat the epoch's end, so a drain saves anew."""
        if not self.at_last_step():
            self.last = None

    def making_room(self, function: write_errors.WriteFunction) -> contextlib.AbstractContextManager[None]:
        """Around a save of the script's own, which no checkpoint of ours may crowd out."""
        if not self.store:
            return contextlib.nullcontext()
        self.store.make_room(for_script=True)
        return write_errors.making_room([function], self.store.give_up_room)

    def scheduled(self, save: Save, write: Callable[[], object], seconds: float = 0.0) -> None:
        """Runs a save of the script's own, and marks it. `seconds` is what it has taken already."""
        loop, client = self.loop, self.client
        began, write_once, results = time.monotonic() - seconds, loop.once(write), []

        def on_marked(save: Save, problem: str | None) -> None:
            results.append((save, problem))
            if problem:
                client.say(f"{save.path} cannot be marked as whole, so it will not be resumed: {problem}")
            else:
                self._report(save, began, [])
            loop.after_save()

        self._saves_of_step[save.step] += 1
        name = f"{loop.name}/step-{save.step}/{self._saves_of_step[save.step]}"
        if not loop.active:
            with client.rounds(name, ROUNDS):
                pass  # Giving the rounds up keeps the other ranks from waiting for this one.
        else:
            with loop.guard(), loop.timer.held():
                save = dataclasses.replace(save, state=files.VERSION)
                loop.marker_thread = self._saver.mark(
                    name, save, self._with_state(lambda _: write_once()), on_marked
                )
                save, problem = results[0] if results else (save, NO_LINK)
                # Until a resume has its verdict, another start may need the checkpoint that it came from.
                is_put_off = loop.after_verdict(lambda: self.prune(save, whole=not problem))
                if not (is_put_off or (problem and client.broken)):
                    self.prune(save, whole=not problem)
        write_once()

    def _answer(self, due: list[SaveRequest]) -> None:
        loop, reason = self.loop, reason_for(due)
        self.client.take(due)
        stop = reason == "drain" and not self.at_last_step()
        save = self.plan("end" if reason == "drain" and not stop else reason)
        log.debug("answering %s with %s", due, save)
        try:
            with loop.timer.saving():
                self._save_for(due, dataclasses.replace(save, state=files.VERSION))
            if stop and loop.witnessing.stay(f"{save_name(due)}/stay", save.step):
                loop.leave_after_witness()
                return
        except NotSaved as problem:
            tell_of_failure(self.client, save.step, save.path, reason, str(problem))
            self.client.decline([request for request in due if stop or not request.stop], str(problem))
        loop.after_save()
        if stop:
            loop.stop()

    def _save_for(self, due: list[SaveRequest], save: Save) -> None:
        loop, client, name, began = self.loop, self.client, save_name(due), time.monotonic()
        patience = None if client.stopping else collective_timeout()  # A drain has its own deadline.
        if loop.marker_thread:
            loop.marker_thread.join(client.patience())
        last = self.last if self.last and self.last.step == save.step else None
        mine = f"{save.step} {'saved' if last else 'unsaved'}"
        client.ending = save.reason == "drain" and last is not None
        answers = client.exchange(name, mine, patience)
        if answers is None:
            with client.rounds(name, ROUNDS):  # A rank that comes later must not start to save alone.
                raise NotSaved(client.broken or NO_LINK)
        if any(not answer.startswith(f"{save.step} ") for answer in answers):
            raise NotSaved(GAVE_UP if GAVE_UP in answers else "the ranks are at different steps")
        if last and answers == (mine,):
            loop.report(dataclasses.replace(last, reason=save.reason), due)
            return
        client.ending = False
        with generators.preserved():
            save = self._saver.save(name, save, self._with_state(self.write))
            self._report(save, began, due)
            with loop.guard():
                self.prune(save, whole=True)

    def _with_state(self, write: Callable[[Save], object]) -> Callable[[Save], None]:
        """The result writes the framework's files, and then this rank's state file."""

        def write_all(save: Save) -> None:
            if save.state and not save.is_pointer:
                self.state.begin_measuring(save.step)
            self.loop.call_framework(write, save)
            if not save.state:  # The save cannot be marked, so nobody would read the file.
                return
            try:
                files.write(
                    save.folder, self.client.rank, self.capture(save) | {"trackers": trackers.current()}
                )
            except Exception as error:
                log.ignored()
                raise NotSaved(describe(error)) from error
            self.loop.witnessing.watch(save.folder)
            if self.store:
                self.store.finite = self.state.finite

        return write_all

    def _report(self, save: Save, began: float, due: list[SaveRequest]) -> None:
        self.last = self.loop.record(save.step, str(save.path), save.reason, began, self.loop.identity.loop)
        self.loop.report(self.last, due)

    def _has_trained_weights(self, due: list[SaveRequest]) -> bool:
        """A callback may have swapped averaged weights in for the evaluation, which must not be saved."""
        before, self._weights_before_evaluation = self._weights_before_evaluation, None
        if before is not None:
            mine = str(repr(norms.measure(self.state.trained())) == repr(before))
            answers = self.client.exchange(f"{save_name(due)}/evaluation", mine, collective_timeout())
            self._saves_in_evaluation = answers == ("True",)
        return self._saves_in_evaluation

    def _follow_trace(self, trace: Trace) -> None:
        step, state = self.loop.step(), self.state
        if trace.is_new(step):
            trace.step(step, optimizers.rates(state.optimizers()), state.trained(), state.optimizer_state())
        if trace.wants_save(step) and self.can_save() and not self.at_last_step():
            self.last = None  # The script's own checkpoint of this step could be gone by the next start.
            self._answer([SaveRequest(Trace.REQUEST, stop=False)])
            trace.saved(step)
        elif trace.save_at and self.at_last_step():
            trace.end()
