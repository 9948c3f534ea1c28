"""Saves with the Trainer's own code, and marks the checkpoints that the script saves."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .... import log
from ...checkpoints import write_errors
from ...checkpoints.fingerprint import Fingerprint
from ...checkpoints.saving import NotSaved
from ...checkpoints.state import generators
from ...checkpoints.state.training import Snapshot, Stored
from ...checkpoints.store import Save
from ...wrapping import Hooks, replaced
from ..saves import Saves
from ..trainer_loop import TrainerLoop
from . import folders, model_files, setup, tensorboard
from .position import DataPosition, RunningLoss


@dataclass
class _Evaluation:
    """The state when an evaluation began. A save during the evaluation stores this."""

    pending: tuple[str, ...]  # as in Marker
    generators: dict[str, Any]
    position: Stored  # The evaluation's loader may share a seeded collator with the training's.
    snapshot: Snapshot
    batches: int = 0


class TransformersSaves(Saves):
    def __init__(self, loop: TrainerLoop, module: ModuleType, position: DataPosition, loss: RunningLoss):
        super().__init__(loop)
        self._module, self._trainer, self._position, self._loss = module, position.trainer, position, loss
        self._is_peft = module._is_peft_model(self._trainer.model)  # FSDP 1 will hide this later.
        self._rotation = folders.Rotation(module, self._trainer)
        self._save_checkpoint = self._trainer._save_checkpoint
        self._just_saved: Save | None = None
        self.evaluation: _Evaluation | None = None
        self.pending: tuple[str, ...] = ()  # in a save by the survivors of a lost rank

    def install(self, hooks: Hooks) -> None:
        self.start_trace()
        hooks.replace(self._trainer, "_save_checkpoint", self._on_scheduled_save)
        hooks.after(self._trainer.callback_handler, "on_prediction_step", self._on_evaluation_batch)
        hooks.after(self._trainer.callback_handler, "on_save", self._reseal)

    def evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps an evaluation that the training loop has scheduled. Each of its batches is a safe point."""
        with self.loop.guard():
            self.before_evaluation()
            pending = ("evaluate", "save") if self._trainer.control.should_save else ("evaluate",)
            self.evaluation = _Evaluation(
                pending, generators.of_process(), self._position.capture(), self.state.snapshot()
            )
        try:
            return original(*args, **kwargs)
        finally:
            self.evaluation = None

    def can_save(self) -> bool:
        # An epoch's own evaluation and save follow its last step at once, so the save waits for those.
        control, position = self._trainer.control, self._position
        epoch_ends_next = position.is_read() or control.should_epoch_stop or control.should_training_stop
        return bool(self.evaluation or position.epoch_has_ended or not epoch_ends_next)

    def at_last_step(self) -> bool:
        trainer = self._trainer
        return bool(trainer.control.should_training_stop or self.loop.step() >= trainer.state.max_steps)

    def plan(self, reason: str) -> Save:
        step, pending = self.loop.step(), self.evaluation.pending if self.evaluation else self.pending
        save = Save(self.loop.output / f"checkpoint-{step}", step, reason, pending=pending)
        # The Trainer takes the folder of its best step for the best model, whoever wrote it.
        may_be_best = (
            "evaluate" in pending and "save" not in pending and self._trainer.args.metric_for_best_model
        )
        is_best = getattr(self._trainer.state, "best_global_step", None) == step
        if may_be_best or is_best or reason == "timer" or self.loop.trace:
            return save.moved_to(self.loop.private / f"step-{step}")
        return save

    def write(self, save: Save) -> None:
        trainer, args = self._trainer, self._trainer.args
        with self._in_its_folder(save), Hooks() as hooks:
            hooks.replace(args, "save_only_model", False)
            # With a strategy the ranks would meet in a barrier, and hang if the save of one has raised.
            hooks.replace(args, "save_strategy", type(args.save_strategy)("no"))
            hooks.enter_context(model_files.allowing_tied_weights(self._module))
            hooks.enter_context(self._rotation.postponed())
            if self.state.sharded:
                hooks.enter_context(
                    write_errors.failing_at_the_end([(trainer, "_save")], setup.engine(trainer))
                )
            if self.evaluation:  # The resumed run evaluates again, from the start.
                generators.restore(self.evaluation.generators)
            self._save_checkpoint(trainer.model_wrapped, None)

    def capture(self, save: Save) -> Stored:
        trainer, state, evaluation, has_all_weights = self._trainer, self.state, self.evaluation, False
        if self.store and not (save.path / self._module.TRAINER_STATE_NAME).exists():
            raise NotSaved(f"{type(trainer).__name__} did not write its state to {save.path}")

        def lacking(changed: set[str], _: Fingerprint) -> set[str]:
            nonlocal has_all_weights
            if state.sharded:
                return changed if self._is_peft else set()
            found = model_files.lacking(self._module, trainer.model, save.path, changed)
            has_all_weights = bool(found) and found == changed
            return found | model_files.frozen_heads(self._module, trainer.model)

        now = evaluation.snapshot if evaluation else state.snapshot()
        at_save = state.glance() if evaluation else now.glance
        stored = state.capture(save.step, now, at_save, lacking, self.client.rank)
        stored["trainer"] = {
            "place": evaluation.position if evaluation else self._position.capture(),
            "epoch_start": self._position.epoch_start,
            "has_all_weights": has_all_weights,
            "loss": self._loss.total(),
            "first_step": getattr(trainer, "_initial_global_step", 0),
            "last_logged": trainer._globalstep_last_logged,
            "stops": trainer.control.should_training_stop and save.step < trainer.state.max_steps,
            "stops_epoch": trainer.control.should_epoch_stop,
            "tensorboard": tensorboard.folder(trainer),
        }
        return stored

    def prune(self, save: Save, whole: bool) -> None:
        store, is_usual = self.store, save.target is None
        # A save that somebody asked for deletes nothing, and nor does one of weights that are not finite.
        if not save.scheduled and (save.reason == "request" or not is_usual or (store and not store.finite)):
            self._rotation.cancel()
        self._rotation.run(store, save)
        if store and whole and save.reason != "request" and not self.loop.trace:
            is_limited = self._trainer.args.save_total_limit and save.reason != "timer"
            store.prune(save, ("timer", "replaced", *(("drain", "end", "request") if is_limited else ())))
        self._just_saved = save if whole else None
        if not save.scheduled and save.reason != "timer":
            self._call_on_save(save)

    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        save = Save(folder, self.loop.step(), "request", f"checkpoint-{self.loop.step()}")
        save.path.mkdir(parents=True, exist_ok=True)
        self.write(save)
        self._call_on_save(save)
        found = {
            f"{name}'s state": each.state_dict()
            for name, each in setup.roots(self._trainer).items()
            if hasattr(each, "state_dict") and each is not self._trainer.model
        }
        return found | (model_files.added(self._module, folder) if self.store else {})

    def _on_evaluation_batch(self) -> None:
        if self.evaluation:
            self.evaluation.batches += 1
            self.safe_point(self.evaluation.batches)

    def _on_scheduled_save(self, *args: Any, **kwargs: Any) -> None:
        loop, trainer = self.loop, self._trainer

        def write() -> None:
            rotation = self._rotation.postponed() if loop.active else contextlib.nullcontext()
            with rotation, self.making_room((trainer, "_save")):
                self._save_checkpoint(*args, **kwargs)

        save = Save(loop.output / f"checkpoint-{loop.step()}", loop.step(), "periodic")
        if os.path.abspath(trainer.args.output_dir) != str(loop.output):
            self._save_checkpoint(*args, **kwargs)
        elif trainer.args.save_only_model:
            write()  # Without the optimizer a resume would give another model, so this save is not marked.
            with loop.guard():
                self._rotation.run(self.store, save)
        else:
            self.scheduled(save, write)

    def _call_on_save(self, save: Save) -> None:
        trainer = self._trainer
        with self._in_its_folder(save), replaced(trainer.control, "should_save", False):
            self.loop.call_framework(
                trainer.callback_handler.on_save, trainer.args, trainer.state, trainer.control
            )

    def _reseal(self) -> None:
        save, self._just_saved = self._just_saved, None
        if save and self.store:
            with self.loop.guard(), log.suppress(OSError):
                self.store.reseal(save.folder)

    @contextlib.contextmanager
    def _in_its_folder(self, save: Save) -> Iterator[None]:
        with Hooks() as hooks:
            if save.target:
                hooks.replace(self._trainer.args, "output_dir", str(save.folder))
                hooks.replace(self._trainer.args, "push_to_hub", False)
            yield
