"""A training loop: the interface that each framework's adapter fills in, and what they have in common."""

import abc
import collections
import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from ... import variables
from ...core.agreement import Stage
from ...protocol import rank_link, records
from ...protocol.rank_link import SaveRequest
from .. import restart, trackers
from ..checkpoints import choosing, recipe, resuming, writes
from ..checkpoints.choosing import Choice, Wishes
from ..checkpoints.fingerprint import Measure
from ..checkpoints.identity import Identity, digest
from ..checkpoints.markers import Marker
from ..checkpoints.next_step import NextStep
from ..checkpoints.resume import Resume, current_plan
from ..checkpoints.saving import ROUNDS, NotSaved, Saver, tell_of_failure
from ..checkpoints.state import files, generators, norms, optimizers
from ..checkpoints.state.training import Parts, Stored, TrainingState
from ..checkpoints.store import Save, Store
from ..checkpoints.trace import Trace
from ..checkpoints.witness import Witness
from ..client import GAVE_UP, INTERRUPTED, NO_LINK, RankClient, save_name
from ..errors import describe
from ..process_group import collective_timeout
from ..timer import Timer, reason_for
from ..wrapping import Hooks
from .witnessing import EvaluationCut, Witnessing

_output_folders: list[Path] = []  # of the loops that this process has run


class TrainingLoop(abc.ABC):
    """An adapter calls `start`, then `safe_point` after each step, and in the end `finish` or `raised`."""

    framework: ClassVar[str]
    own_folder: ClassVar[str] = "hyperpod-graceful"  # in the output folder; it has a subfolder for each run
    saves_in_output: ClassVar[bool] = False  # whether the framework's checkpoints are folders directly in it

    def __init__(self, client: RankClient, output: str, rank: int, world: int) -> None:
        self.client, self.output = client, Path(os.path.abspath(output))
        self.identity = Identity.of(self.framework, self.output, _output_folders, world)
        subfolders = ("",) * self.saves_in_output + (f"{self.own_folder}/{digest(self.identity.run)}",)
        self.private = self.output / subfolders[-1]
        self.store = Store(self.identity, self.output, subfolders, client.say) if rank == 0 else None
        self.active = False
        self.state: TrainingState | None = None  # if all ranks write state files
        self.witnessing = Witnessing(client, self.watch, self._on_witness)
        self.is_leaving = False  # A drain has saved, and only waits for its witness.
        self.resume: Resume | None = None
        self.trace: Trace | None = None
        self._place = (rank, world)
        name, plan = f"loop-{len(_output_folders)}", current_plan()
        self._name = f"{name}@{restart.Start.number}" if restart.Start.number else name
        self._plan = plan if plan and plan.loop == name else None
        self._after_verdict: list[Callable[[], None]] = []
        self._before_evaluation: dict[str, Measure] | None = (
            None  # the weights, until the ranks have compared
        )
        self._saves_in_evaluation = True
        self._timer = Timer(client)
        self._saver = Saver(client, self.store, self.private)
        self._saves_of_step: collections.Counter[int] = collections.Counter()
        self._marking: threading.Thread | None = None
        self._last: records.Checkpoint | None = None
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

    @abc.abstractmethod
    def watch(self, step: NextStep, hooks: Hooks) -> None:
        """Shows it the batches and the losses of the next step, and ends it before the update."""

    @abc.abstractmethod
    def skip_to_next_step(self, step: NextStep) -> None:
        """In a drain, no evaluation, save, or end of an epoch or of training may precede the witness."""

    @abc.abstractmethod
    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        """For a rehearsal: the state that a checkpoint written now would get from the script's hooks."""

    def obstacle(self, marker: Marker) -> str | None:
        """Why the framework could not load that checkpoint, if that is known without trying."""
        return None

    # What an adapter calls.

    @classmethod
    def left_alone(cls, client: RankClient, error: Exception) -> None:
        """Says why no loop could be made."""
        client.warn(f"this {cls.framework} run will not save on preemption: {describe(error)}")

    def start(
        self,
        scripts_choice: Any,
        parts: Parts,
        settings: Callable[[], recipe.Settings],
        set_up_from: str | None = None,
    ) -> Choice:
        """Finds the checkpoint to resume from, if this run has one."""
        client = self.client
        if client.stopping:
            self.stop()
        self.active = True
        if self.store:
            client.on_stop, client.before_exit = self.store.claim.take, self.store.claim.release
        client.enter(self.framework, *self._place, Stage.WARMING_UP)
        with self.guard():
            path = os.fspath(scripts_choice) if isinstance(scripts_choice, str | os.PathLike) else None
            wishes = Wishes(
                path,
                self.obstacle,
                only_requested=Trace.is_comparing(),
                plan=self._plan,
                set_up_from=set_up_from,
            )
            self.add_to_recipe(settings)
            start = resuming.agree(client, self.store, self._name, self.output, wishes, collective_timeout())
            if start is None:
                if not client.stopping:
                    client.warn(f"{client.broken or NO_LINK}, so the script's own choice of checkpoint holds")
                return Choice()
            choice, self.state = start.choice, TrainingState(parts) if start.all_current else None
            if choice.state != files.VERSION or not self.state or (self._plan and self._plan.mode == "plain"):
                choice = dataclasses.replace(choice, state=0)
            if choice.path:
                self.resume = Resume(client, choice, self._name, self._plan)
            if folder := os.environ.get(variables.TRACE):
                self.trace = Trace(
                    folder, *self._place, choice.step if choice.path else None, self._final_state
                )
            return choice
        return Choice()

    def add_to_recipe(self, settings: Callable[[], recipe.Settings]) -> None:
        """Some exist only once the framework has begun to load. The ranks then start again if need be."""
        if not self.store:
            return
        self.store.recipe = self.store.recipe or recipe.Recipe.of(self.identity.command)
        with contextlib.suppress(Exception):  # A setting that we cannot read is no sign of other training.
            self.store.recipe.add(settings())
        resume = self.resume
        if resume and self.state and (marker := self.store.own.get(Path(resume.choice.folder or ""))):
            follows_checkpoint = resume.choice.scripts != "none" or self.state.script_has_loaded
            if why := choosing.why_other_training(self.store, marker, self.client.world, follows_checkpoint):
                resume.other_training(why)

    def tracking(self) -> contextlib.AbstractContextManager[None]:
        """Around the framework's loop, which may open a run in a tracker."""
        stored = self.resume.of_rank_zero if self.resume and self.resume.choice.state else {}
        return trackers.continuing(stored.get("trackers", {}) if self.client.rank == 0 else {})

    def making_room(self, writers: list[writes.Writer]) -> contextlib.AbstractContextManager[None]:
        """Around a save of the script's own, which no checkpoint of ours may crowd out."""
        if not self.store:
            return contextlib.nullcontext()
        self.store.make_room(for_script=True)
        return writes.making_room(writers, self.store.give_up_room)

    def before_start_up(self) -> None:
        with self._looking():
            if self.state:
                self.state.before_start_up()

    def after_start_up(self) -> None:
        stored = self.resume.stored if self.resume and self.resume.choice.state else None
        with self._looking():
            if self.state:
                self.state.after_start_up(stored)
            if self.state and stored:
                self.witnessing.watch(self.state)

    def before_evaluation(self) -> None:
        self.witnessing.end_early()
        if self.resume and self.state:
            self.resume.before_evaluation(self.state)
        self._before_evaluation = norms.measure(self.state.trained()) if self.state else None

    def before_first_update(self) -> None:
        """Until here a drain ends the rank at once, since there is nothing to save."""
        if self.active:
            self.client.at_safe_point()
            self.witnessing.note_update(self.step())
            if self.store and self.state and self._timer.is_waiting:
                with self.guard():
                    self._timer.start(self.state.checkpoint_bytes())

    def safe_point(self, batch: int = 0) -> None:
        """Comes after a step, or after that batch of an evaluation. Raises SystemExit to stop."""
        if self.trace and not batch:
            self._follow_trace(self.trace)
        while self.active and (due := self.client.at_safe_point(batch)):
            with self.guard():
                if not self.can_save() or (batch and not self._has_trained_weights(due)):
                    return
                self._answer(due)
            if batch and self.is_leaving:
                raise EvaluationCut
            # A drain that began during that save can use it, so this is a safe point once more.
            if batch:
                return

    def scheduled_save(self, save: Save, write: Callable[[], object], seconds: float = 0.0) -> None:
        """Runs a save of the script's own, and marks it. `seconds` is what it has taken already."""
        began, called, problems = time.monotonic() - seconds, [], []

        def write_once(save: Save) -> None:
            called.append(True)
            write()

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
                write_all = functools.partial(self._write_all, write_once)
                self._marking = self._saver.mark(name, self._with_state(save), write_all, report)
                save, problem = problems[0] if problems else (save, NO_LINK)
                if self.resume and self.resume.is_open:  # Another start may need the checkpoint.
                    self._after_verdict.append(lambda: self.prune(save, whole=not problem))
                elif not (problem and self.client.broken):
                    self.prune(save, whole=not problem)
        if not called:
            write()

    def end_epoch(self) -> None:
        """A resume from this step's checkpoint would repeat the epoch's end, so a drain saves anew."""
        if not self.at_last_step():
            self._last = None

    def finish(self) -> None:
        if self.is_leaving:
            self.stop()
        self._conclude(None, "")
        if self.trace and (self.trace.recording or self.trace.save_at):
            self.trace.end()
        if self.active:
            with self.guard():
                if self._marking:
                    self._marking.join(
                        self.client.patience() if self.client.link_is_slow else collective_timeout()
                    )
                self.client.finish(self.store.finish() if self.store else ())
                trackers.finished()
        self._end()

    def raised(self, error: BaseException) -> None:
        """The framework's loop has ended with an exception."""
        if self.is_leaving and isinstance(
            error, Exception
        ):  # The checkpoint is whole, and lacks only a witness.
            self.stop()
        if self.resume:
            self.resume.failed(error)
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
            if self.is_leaving:  # The checkpoint is whole, and lacks only a witness.
                self.stop()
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
            if stop and self.state and self.witnessing.stay(f"{save_name(due)}/stay", save.step):
                self._leave_after_witness()
                return
        except NotSaved as problem:
            tell_of_failure(self.client, save.step, save.path, reason, str(problem))
            self.client.decline([request for request in due if stop or not request.stop], str(problem))
        self._release_claim()
        if stop:
            self.stop()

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
            write_all = functools.partial(self._write_all, self.write)
            save = self._saver.save(name, self._with_state(save), write_all)
            self._report(self._checkpoint(save, began), due)
            with self.guard():
                self.prune(save, whole=True)

    def _with_state(self, save: Save) -> Save:
        return dataclasses.replace(save, state=files.VERSION) if self.state else save

    def _write_all(self, write: Callable[[Save], object], save: Save) -> None:
        """The framework's files, and then this rank's state file."""
        if self.state and not save.is_pointer:
            self.state.begin_measuring(save.step)
        self.call_framework(write, save)
        try:
            if self.state:
                stored = {**self.capture(self.state, save), "trackers": trackers.current()}
                files.write(save.folder, self.client.rank, stored)
        except Exception as error:
            raise NotSaved(describe(error)) from error
        if self.state:
            self.witnessing.watch(self.state, save.folder)
        if self.state and self.store:
            self.store.finite = self.state.finite

    def _checkpoint(self, save: Save, began: float) -> records.Checkpoint:
        seconds, kept = time.monotonic() - began, max(0.0, began - self._last_at)
        facts = (save.step, str(save.path), seconds, time.time(), save.reason, kept, self.identity.loop)
        return records.Checkpoint(*facts)

    def _report(self, checkpoint: records.Checkpoint, due: list[SaveRequest]) -> None:
        self._last, self._last_at = checkpoint, time.monotonic()
        self._timer.reset(checkpoint.seconds)
        self.client.send(rank_link.Saved(checkpoint, tuple(request.id for request in due)))

    def _follow_trace(self, trace: Trace) -> None:
        step = self.step()
        if self.state and trace.is_new(step):
            rates = optimizers.rates(self.state.optimizers())
            trace.step(step, rates, self.state.trained(), self.state.optimizer_state())
        if trace.wants_save(step) and self.can_save() and not self.at_last_step():
            self._last = None  # The script's own checkpoint of this step could be gone by the next start.
            self._answer([SaveRequest(Trace.REQUEST, stop=False)])
            trace.saved(step)
        elif trace.save_at and self.at_last_step():
            trace.end()

    def _final_state(self, folder: Path) -> dict[str, Any]:
        return {**(self.state.everything() if self.state else {}), **self.saved_by_script(folder)}

    def _has_trained_weights(self, due: list[SaveRequest]) -> bool:
        """A callback may have swapped averaged weights in for the evaluation, which must not be saved."""
        before, self._before_evaluation = self._before_evaluation, None
        if self.state and before is not None:
            mine = str(repr(norms.measure(self.state.trained())) == repr(before))
            answers = self.client.exchange(f"{save_name(due)}/evaluation", mine, collective_timeout())
            self._saves_in_evaluation = answers == ("True",)
        return self._saves_in_evaluation

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """After an error in here a first start trains on unprotected, and a resume goes as stock's."""
        if self.resume and self.resume.choice.state:
            with self.resume.adding():
                yield
        else:
            with self.guard():
                yield

    def _leave_after_witness(self) -> None:
        assert self.witnessing.step
        # The checkpoint is whole, so the loss of a peer may now end this rank at once.
        self.active, self.is_leaving, self.client.ending = False, True, False
        self.skip_to_next_step(self.witnessing.step)

    def _on_witness(self, found: Witness | None, why_none: str) -> None:
        if self.is_leaving:
            self.client.ending = True
            self.client.exchange(f"{self._name}/witness-written", "", self.client.patience())
            self.stop()
        self._conclude(found, why_none)

    def _conclude(self, found: Witness | None, why_none: str) -> None:
        if self.resume:
            self.resume.conclude(found, why_none)
        while self._after_verdict:
            with self.guard():
                self._after_verdict.pop(0)()

    def _release_claim(self) -> None:
        if self.store and not self.client.stopping:
            self.store.claim.release()

    def _end(self) -> None:
        self.active = False
        self._timer.stop()
        self.witnessing.close()
        if self.store:
            self.client.on_stop = lambda: None
            self.store.claim.release()

    def stop(self) -> NoReturn:
        self.active, self.client.ending = False, True
        raise SystemExit(INTERRUPTED)
