"""Resumes the Trainer. It loads its checkpoint as it always does, and we then add what that lacks.

That follows the script's hooks for the start of training, and those of a resumed epoch if they are needed.
"""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ...checkpoints.resume import Resume
from ...checkpoints.state import epoch_start, weights, workers
from ...checkpoints.state.reader import OTHER_DATA
from ...checkpoints.state.tensors import torch
from ...checkpoints.state.training import TrainingState
from ...checkpoints.trial import Severity
from ...wrapping import Hooks, nothing
from . import fsdp, tensorboard
from .place import Place

STEP_END = "_maybe_log_save_evaluate"  # follows each optimizer step and each epoch
_LOAD_MODEL, _LOAD_OPTIMIZER = "_load_from_checkpoint", "_load_optimizer_and_scheduler"


class Resumption:
    """For a checkpoint to which we add nothing but the evaluation that its save cut short."""

    def __init__(
        self, resume: Resume, module: ModuleType, place: Place, ignore_keys: Any, hooks: Hooks
    ) -> None:
        self._resume, self._module, self._place, self._hooks = resume, module, place, hooks
        self._trainer, self._ignore_keys = place.trainer, ignore_keys
        self._pending = resume.choice.pending
        self.loss = 0.0  # the saved running loss, until the Trainer has been given it
        # ms-swift's option is meant for the script's own warm start, and would drop our optimizer.
        if getattr(self._trainer.args, "resume_only_model", False):
            hooks.replace(self._trainer.args, "resume_only_model", False)
        self._loaders = [
            (self._trainer, _LOAD_MODEL),
            (self._trainer, _LOAD_OPTIMIZER),
            (module, "deepspeed_load_checkpoint"),
        ]
        for owner, name in self._loaders:
            hooks.within(owner, name, resume.loading)

    def install(self) -> None:
        self._hooks.after(self._trainer, "_load_rng_state", self._evaluate_again)

    def after_start_up(self) -> None:
        self._resume.conclude(None)
        if self._trainer.state.global_step >= self._trainer.state.max_steps:
            self._evaluate_again()
            self._take_no_step()

    def add_running_loss(self, loss: Any) -> None:
        if self.loss and loss is not None:
            loss += self.loss
            self.loss = 0.0

    def _take_no_step(self) -> None:
        """Resumed after its last step, the Trainer would run one more."""
        trainer, hooks = self._trainer, self._hooks
        trainer.control.should_training_stop = True
        trainer._total_loss_scalar, self.loss = trainer._total_loss_scalar + self.loss, 0.0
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
        known = {
            "model": trainer.model_wrapped,
            "ignore_keys_for_eval": self._ignore_keys,
            "epoch": self._place.epoch,
        }
        # The other arguments only serve logging.
        _, *parameters = inspect.signature(getattr(self._module.Trainer, STEP_END)).parameters.values()
        getattr(trainer, STEP_END)(
            *(known.get(each.name) for each in parameters if each.default is each.empty)
        )


class ExactResumption(Resumption):
    def install_exact(self, state: TrainingState) -> None:
        self.state = state
        trainer, hooks, handler = self._trainer, self._hooks, self._trainer.callback_handler
        self._saved, first = self._resume.stored["trainer"], self._resume.of_rank_zero["trainer"]
        self._load_as_given = {name: getattr(owner, name) for owner, name in self._loaders}
        self._has_all_weights, self.loss = first["has_all_weights"], self._saved["loss"]
        self._is_steered = self._awaits_epoch = self._is_in_resumed_epoch = self._stops = False
        tensorboard.keep_folder(trainer, first.get("tensorboard"))
        hooks.replace(trainer.args, "eval_on_start", False)
        hooks.replace(trainer, "_load_rng_state", nothing)
        hooks.replace(trainer, "_issue_warnings_after_load", nothing)  # The check tells of missing weights.
        hooks.wrap(trainer, _LOAD_MODEL, self._load_model)
        hooks.wrap(trainer, _LOAD_OPTIMIZER, self._load_optimizer)
        if trainer.is_fsdp_enabled:
            hooks.wrap(self._module, "load_fsdp_optimizer", fsdp.load_optimizer)
        hooks.within(trainer, "_load_callback_state", self._steering)
        hooks.before(handler, "on_train_begin", self._stop_steering)
        hooks.wrap(handler, "on_epoch_begin", self._begin_epoch)
        hooks.before(handler, "on_epoch_end", self._end_epoch)
        hooks.wrap(trainer, "training_step", self._with_running_loss)
        self._hide_warning_of_no_data()

    def after_start_up(self) -> None:
        self._awaits_epoch = self._is_steered and not self._saved["place"]["ended"]
        if not self._awaits_epoch:
            self._restore()
            if self._stops:
                self._take_no_step()

    def _load_model(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """PEFT would load only one adapter, and not in the shapes that AdaLoRA has saved."""
        state, resume = self.state, self._resume
        is_usual = getattr(type(self._trainer), _LOAD_MODEL) is getattr(self._module.Trainer, _LOAD_MODEL)
        with resume.adding():
            state.before_loading(resume.stored)
            with state.loading():
                if not (self._has_all_weights and is_usual):
                    load(*args, **kwargs)
            weights.restore(resume.tensors, {weights.MODEL: self._trainer.model})

    def _load_optimizer(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._resume.adding(), self.state.loading():
            if self.state.regroup(self._resume.stored):
                load(*args, **kwargs)

    def _load_again(self, weights_differ: bool) -> None:
        trainer, path, load = self._trainer, self._resume.choice.path, self._load_as_given
        if trainer.is_deepspeed_enabled:
            is_strict = not self._module._is_peft_model(trainer.model)
            load["deepspeed_load_checkpoint"](trainer.model_wrapped, path, load_module_strict=is_strict)
        elif weights_differ and not self._has_all_weights:
            load[_LOAD_MODEL](path, *[trainer.model_wrapped] * trainer.is_fsdp_enabled)
        self._load_optimizer(load[_LOAD_OPTIMIZER], path)

    @contextlib.contextmanager
    def _steering(self) -> Iterator[None]:
        """The Trainer has read its state, and is about to work out its place in the data from it."""
        with self.state.loading():
            yield
        trainer, resume, stored = self._trainer, self._resume, self._saved["place"]
        self._step, control = trainer.state.global_step, trainer.control
        control.should_log = control.should_evaluate = control.should_save = False
        if not self._place.fits(stored):
            if resume.approach.skips_data and not resume.resized:
                resume.note(Severity.INEXACT, OTHER_DATA, about_data=True)
            return
        # The option is there to save time, and an indexed dataset is skipped in none.
        self._skips = resume.approach.skips_data and not (
            trainer.args.ignore_data_skip and stored["length"] is None
        )
        self._hooks.replace(trainer.args, "ignore_data_skip", False)
        self._is_steered = True
        trainer.state.global_step = self._place.steer(self._step, stored, resume.resized)

    def _stop_steering(self) -> None:
        trainer = self._trainer
        trainer.state.global_step = trainer._globalstep_last_logged = self._step
        self._place.epoch = self._saved["place"]["epoch"]
        if (
            self._step > trainer.state.max_steps
            and not self._resume.resized
            and self._resume.choice.scripts != "this"
        ):
            self._resume.other_training(f"training now ends at step {trainer.state.max_steps}")

    def _begin_epoch(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._awaits_epoch:
            return begin(*args, **kwargs)
        self._awaits_epoch, self._is_in_resumed_epoch = False, True
        resume, start = self._resume, self._saved.get("epoch_start", {})
        if start is not None:
            # The Trainer's own resume runs the hooks again in mid-epoch, so its script may count on that.
            as_stock = resume.choice.scripts == "this" and not self._saved["place"]["is_read"]
            writes = start.get("writes", False)
            resume.consider_epoch_start(
                epoch_start.is_needed(self.state, start) or (as_stock and not writes), writes
            )
        if resume.approach.reruns_epoch_start:
            if start:
                resume.restore_moment(self.state, start["moment"])
            begin(*args, **kwargs)
        self._place.begin_epoch(start or None)
        self._restore()
        return self._trainer.control

    def _restore(self) -> None:
        trainer, resume, saved = self._trainer, self._resume, self._saved
        with resume.adding():
            if not resume.resized:
                self._place.restore_evaluation(saved["place"])
            if saved.get("evaluates_with_live_workers"):  # from release 0.3.0
                workers.start(getattr(trainer.get_eval_dataloader(), "base_dataloader", None))
            resume.restore(self.state, trainer.state.global_step, self._load_again)
            seeks = self._is_steered and not resume.resized
            if seeks and (difference := self._place.go_to(saved["place"], self._skips)):
                resume.note(Severity.INEXACT, difference, about_data=True)
        resume.confirm()

        trainer._initial_global_step = saved["first_step"]
        trainer._globalstep_last_logged = saved["last_logged"]
        trainer.control.should_epoch_stop = saved["stops_epoch"] and not saved["place"]["ended"]
        trainer.control.should_training_stop = (
            saved["stops"] or trainer.state.global_step >= trainer.state.max_steps
        )
        self._place.epoch_has_ended = saved["place"]["ended"]
        self._evaluate_again()
        self._stops = trainer.control.should_training_stop

    def _with_running_loss(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before version 5 the running loss is a local variable, which only a batch's loss can reach."""
        saved, self.loss = self.loss, 0.0
        loss = train(*args, **kwargs)
        return loss + torch().tensor(saved) if saved else loss  # A plain number would be rounded to 16 bits.

    def _end_epoch(self) -> None:
        trainer, is_resumed_epoch, self._is_in_resumed_epoch = self._trainer, self._is_in_resumed_epoch, False
        if is_resumed_epoch and self._place.is_empty:
            # The Trainer takes an epoch that had no batch left for the end of its data.
            trainer.control.should_training_stop = self._stops
        elif self._place.is_empty and self._resume.is_open and self._resume.has_witness:
            self._resume.note(
                Severity.BAD, f"the data ran out, and training would have ended at step {self._step}"
            )
            self._resume.confirm()


def resumption(resume: Resume, state: TrainingState | None, *args: Any) -> Resumption:
    if state and resume.choice.state:
        exact = ExactResumption(resume, *args)
        exact.install_exact(state)
        return exact
    plain = Resumption(resume, *args)
    plain.install()
    return plain
