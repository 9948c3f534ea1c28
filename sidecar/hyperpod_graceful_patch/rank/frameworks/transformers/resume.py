"""Resumes the Trainer from a checkpoint of this run.

The script's start-up runs on the first weights, as it did the first time, and everything is restored
after it: when the resumed epoch has begun, or when training has, if the checkpoint is from an epoch's end.
"""

import inspect
import logging
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...checkpoints.checking import Resume
from ...checkpoints.state import loaders
from ...checkpoints.state.reader import OTHER_DATA
from ..wrapping import Hooks, nothing

if TYPE_CHECKING:
    from .trainer import TransformersLoop

STEP_END = "_maybe_log_save_evaluate"  # follows each optimizer step and each epoch
_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler")


class Resumption:
    """For a checkpoint with no state files, which is resumed as Transformers does it."""

    def __init__(self, loop: "TransformersLoop", resume: Resume, module: ModuleType, hooks: Hooks) -> None:
        self._loop, self._resume, self._module, self._hooks = loop, resume, module, hooks
        self._trainer = trainer = loop.trainer
        self._pending = resume.choice.pending
        self.loss = 0.0  # the saved running loss, until the Trainer has been given it
        # ms-swift's option is meant for the script's own warm start, and would drop our optimizer.
        if getattr(trainer.args, "resume_only_model", False):
            hooks.replace(trainer.args, "resume_only_model", False)
        for name in _LOADERS:
            hooks.wrap(trainer, name, self._load)
        hooks.wrap(module, "deepspeed_load_checkpoint", self._load)
        hooks.before(trainer.callback_handler, "on_epoch_end", self._on_epoch_end)
        self._install()

    def on_step_end(self, loss: Any) -> None:
        """Comes before the Trainer logs its running loss."""

    def _install(self) -> None:
        self._hooks.after(self._trainer.callback_handler, "on_train_begin", self._on_train_begin)
        self._hooks.after(self._trainer, "_load_rng_state", self._evaluate_again)

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._resume.loading():
            return original(*args, **kwargs)

    def _on_train_begin(self) -> None:
        self._resume.loaded("could not compare anything, since the checkpoint has no fingerprint")
        if self._loop.step() >= self._trainer.state.max_steps:
            self._evaluate_again()
            self._take_no_step()

    def _on_epoch_end(self) -> None:
        loop = self._loop
        ran_out = loop.place.is_empty and self._trainer.control.should_training_stop
        if ran_out and loop.step() == self._resume.choice.step < self._trainer.state.max_steps:
            self._resume.reject(f"the data ran out, and training would have ended at step {loop.step()}")

    def _take_no_step(self) -> None:
        """Resumed after its last step, the Trainer would run one more."""
        trainer, hooks = self._trainer, self._hooks
        trainer.control.should_training_stop = True
        hooks.replace(trainer, "get_batch_samples", lambda *_, **__: ([], None))
        hooks.replace(trainer, STEP_END, nothing)
        for name in ("on_epoch_begin", "on_epoch_end"):
            hooks.replace(trainer.callback_handler, name, lambda *_: trainer.control)
        self._hide_warning_of_no_data()

    def _hide_warning_of_no_data(self) -> None:
        def keep(record: logging.LogRecord) -> bool:
            return "a single sample" not in str(record.msg)

        self._module.logger.addFilter(keep)
        self._hooks.callback(self._module.logger.removeFilter, keep)

    def _evaluate_again(self) -> None:
        """Runs the evaluation that the save cut short, so that the best model and the seeds are as ever."""
        pending, self._pending = self._pending, ()
        if "evaluate" not in pending:
            return
        trainer, control = self._trainer, self._trainer.control
        control.should_log, control.should_evaluate, control.should_save = False, True, "save" in pending
        known = {"model": trainer.model_wrapped, "ignore_keys_for_eval": self._loop.ignore_keys}
        known["epoch"] = self._loop.place.epoch
        # The other arguments only serve logging.
        _, *parameters = inspect.signature(getattr(self._module.Trainer, STEP_END)).parameters.values()
        self._loop.log_evaluate_and_save(
            *(known.get(each.name) for each in parameters if each.default is each.empty)
        )


class ExactResumption(Resumption):
    def _install(self) -> None:
        trainer, hooks, handler = self._trainer, self._hooks, self._trainer.callback_handler
        self._saved = saved = self._resume.stored["trainer"]
        self._postponed: list[Callable[[], object]] = []
        self._is_restored = self._is_steered = self._has_ended_an_epoch = False
        self.loss = saved["loss"]
        self._stops = False  # as the script had it when the checkpoint was saved
        hooks.replace(trainer.args, "eval_on_start", False)
        hooks.replace(trainer.args, "restore_callback_states_from_checkpoint", False)
        hooks.replace(trainer, "_load_rng_state", nothing)
        hooks.replace(trainer, "_issue_warnings_after_load", nothing)  # The check tells of missing weights.
        hooks.after(trainer, "_load_callback_state", self._steer)
        hooks.before(handler, "on_train_begin", self._stop_steering)
        hooks.after(handler, "on_train_begin", self._on_train_begin)
        hooks.after(handler, "on_epoch_begin", self._restore)
        self._hide_warning_of_no_data()
        self._first_batch = hooks.enter_context(Hooks())
        self._first_batch.wrap(trainer, "training_step", self._add_running_loss)
        if self._loop.is_sharded:
            return
        if self._resume.of_rank_zero["trainer"]["has_all_weights"]:
            hooks.replace(trainer, _LOADERS[0], nothing)
        for name in _LOADERS:
            # A subclass's own loading may replace the model, which is only possible before it is wrapped.
            if name != _LOADERS[0] or getattr(type(trainer), name) is getattr(self._module.Trainer, name):
                hooks.wrap(trainer, name, self._postpone)

    def on_step_end(self, loss: Any) -> None:
        if self.loss and loss is not None:
            loss += self.loss
            self.loss = 0.0

    def _add_running_loss(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before version 5 the running loss is a local variable, which only a batch's loss can reach."""
        self._first_batch.close()
        saved, self.loss = self.loss, 0.0
        return original(*args, **kwargs) + saved

    def _postpone(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._postponed.append(lambda: original(*args, **kwargs))

    def _steer(self) -> None:
        trainer, place, stored = self._trainer, self._loop.place, self._saved["place"]
        self._step, self._is_restored = trainer.state.global_step, False
        if not place.fits(stored):
            if not self._resume.resized:
                self._resume.inexact(OTHER_DATA)
            return
        if trainer.args.ignore_data_skip:
            if stored["length"] is None and not stored["ended"]:
                self._resume.inexact("with ignore_data_skip, the stream is read from its start")
                return
            # The option is there to save time, and an indexed dataset is skipped in none.
            self._hooks.replace(trainer.args, "ignore_data_skip", False)
        self._is_steered = True
        trainer.state.global_step = place.steer(stored, self._resume.resized)

    def _stop_steering(self) -> None:
        trainer = self._trainer
        trainer.state.global_step = trainer._globalstep_last_logged = self._step
        self._loop.place.epoch = self._saved["place"]["epoch"]

    def _on_train_begin(self) -> None:
        if self._saved["place"]["ended"] or not self._is_steered:
            self._restore()
            if self._stops:
                self._take_no_step()

    def _restore(self) -> None:
        if self._is_restored:
            return
        self._is_restored = True
        trainer, loop, resume, saved = self._trainer, self._loop, self._resume, self._saved
        if loop.state is None:
            resume.reject("hyperpod-graceful could not look at the trainer")
        with resume.loading():
            loop.state.regroup(resume.stored)
        while self._postponed:
            self._postponed.pop(0)()
        if saved["evaluates_with_live_workers"]:
            loaders.start_workers(getattr(trainer.get_eval_dataloader(), "base_dataloader", None))
        resume.restore(loop.state)
        if self._is_steered and not resume.resized:
            loop.place.restore(saved["place"])
        resume.check(loop.state, loop.step())

        trainer._initial_global_step = saved["first_step"]
        trainer._globalstep_last_logged = saved["last_logged"]
        trainer.control.should_epoch_stop = saved["stops_epoch"] and not saved["place"]["ended"]
        trainer.control.should_training_stop = self._had_stopped() or loop.step() >= trainer.state.max_steps
        loop.place.epoch_has_ended = saved["place"]["ended"]
        self._evaluate_again()
        self._stops = trainer.control.should_training_stop

    def _had_stopped(self) -> bool:
        """A callback that stops at a time limit expects the next job to go on. Early stopping is final."""
        names = [type(each).__name__ for each in self._trainer.callback_handler.callbacks]
        is_final = not self._resume.choice.finished_elsewhere or any("EarlyStop" in name for name in names)
        return bool(self._saved["stops"] and is_final)

    def _on_epoch_end(self) -> None:
        place = self._loop.place
        is_resumed_epoch = self._is_steered and not self._saved["place"]["ended"]
        if is_resumed_epoch and place.is_empty and not self._has_ended_an_epoch:
            # The Trainer takes an epoch that had no batch left for the end of its data.
            self._trainer.control.should_training_stop = self._stops
        elif not (self._stops or self._saved["place"]["is_read"]):
            super()._on_epoch_end()
        self._has_ended_an_epoch = True
