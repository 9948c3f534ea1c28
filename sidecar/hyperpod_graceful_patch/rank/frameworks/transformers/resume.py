"""At which of the Trainer's methods the steps of a resume happen. They stand in their order."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ...checkpoints.resume import Resume
from ...checkpoints.state import epoch_start, weights, workers
from ...checkpoints.state.reader import OTHER_DATA
from ...checkpoints.trial import Severity
from ...wrapping import Hooks, nothing
from . import fsdp, tensorboard
from .internals import LOAD_MODEL, LOAD_OPTIMIZER, STEP_END
from .position import DataPosition, RunningLoss


class StockResume:
    """For a checkpoint to which we add nothing but the evaluation that its save cut short."""

    def __init__(
        self, resume: Resume, module: ModuleType, position: DataPosition, loss: RunningLoss, ignore_keys: Any
    ) -> None:
        self._resume, self._verdict, self._module = resume, resume.verdict, module
        self._trainer, self._position, self._loss = position.trainer, position, loss
        self._ignore_keys, self._pending = ignore_keys, resume.choice.pending
        self._logged: dict[str, Any] = {}

    def install(self, hooks: Hooks) -> None:
        self._hooks, trainer = hooks, self._trainer
        # ms-swift's option is meant for the script's own warm start, and would drop our optimizer.
        if getattr(trainer.args, "resume_only_model", False):
            hooks.replace(trainer.args, "resume_only_model", False)
        hooks.within(trainer, LOAD_MODEL, self._resume.loading)
        hooks.within(trainer, LOAD_OPTIMIZER, self._resume.loading)
        hooks.within(self._module, "deepspeed_load_checkpoint", self._resume.loading)
        hooks.after(trainer.callback_handler, "on_train_begin", self._after_start_up)
        hooks.after(trainer, "_load_rng_state", self._evaluate_again)

    def _after_start_up(self) -> None:
        self._resume.conclude(None)
        if self._trainer.state.global_step >= self._trainer.state.max_steps:
            self._evaluate_again()
            self._take_no_step()

    def _evaluate_again(self) -> None:
        """Does what the step still had to do, so that the best model and the seeds are as ever."""
        pending, self._pending = self._pending, ()
        if not pending:
            return
        trainer, control, epoch = self._trainer, self._trainer.control, self._position.epoch
        for name in ("log", "evaluate", "save"):
            setattr(control, f"should_{name}", name in pending)
        # The arguments differ between versions. All but these three only serve logging.
        known = {"model": trainer.model_wrapped, "ignore_keys_for_eval": self._ignore_keys, "epoch": epoch}
        if "log" in pending:  # Only survivors leave that undone. The saved loss is added to this one.
            known |= {"tr_loss": self._module.torch.zeros((), device=trainer.args.device), **self._logged}
        _, *parameters = inspect.signature(getattr(self._module.Trainer, STEP_END)).parameters.values()
        required = [known.get(each.name) for each in parameters if each.default is each.empty]
        optional = {x.name: known[x.name] for x in parameters if x.default is not x.empty and x.name in known}
        getattr(trainer, STEP_END)(*required, **optional)

    def _take_no_step(self) -> None:
        """Resumed after its last step, the Trainer would run one more."""
        trainer, hooks = self._trainer, self._hooks
        trainer.control.should_training_stop = True
        trainer._total_loss_scalar += self._loss.take_saved()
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


class ExactResume(StockResume):
    def install(self, hooks: Hooks) -> None:
        super().install(hooks)
        trainer, handler, first = (
            self._trainer,
            self._trainer.callback_handler,
            self._resume.of_rank_zero["trainer"],
        )
        self._state, self._saved = self._resume.state, self._resume.stored["trainer"]
        self._saved_position, self._logged = self._saved["place"], self._saved.get("logged", {})
        self._has_all_weights, self._loss.saved = first["has_all_weights"], self._saved["loss"]
        self._stock_load_model, self._stock_load_optimizer = (
            getattr(trainer, LOAD_MODEL),
            getattr(trainer, LOAD_OPTIMIZER),
        )
        self._is_steered = self._awaits_epoch = self._is_in_resumed_epoch = self._stops = False
        tensorboard.keep_folder(trainer, first.get("tensorboard"))
        # Let the Trainer load.
        hooks.wrap(trainer, LOAD_MODEL, self._load_model)
        hooks.replace(trainer, "_issue_warnings_after_load", nothing)  # The check tells of missing weights.
        hooks.wrap(trainer, LOAD_OPTIMIZER, self._load_optimizer)
        if trainer.is_fsdp_enabled:
            hooks.wrap(self._module, "load_fsdp_optimizer", fsdp.load_optimizer)
        hooks.within(trainer, "_load_callback_state", self._steering)
        hooks.before(handler, "on_train_begin", self._stop_steering)
        # Add what it forgot, after the script's start-up or at the start of the resumed epoch.
        hooks.replace(trainer.args, "eval_on_start", False)
        hooks.wrap(handler, "on_epoch_begin", self._begin_epoch)
        hooks.replace(trainer, "_load_rng_state", nothing)
        hooks.wrap(trainer, "training_step", self._loss.add_saved_to_batch)
        # Compare. The witness ends the resume in the first step, unless the data has no batch left.
        hooks.before(handler, "on_epoch_end", self._end_epoch)
        self._hide_warning_of_no_data()

    # Let the Trainer load.

    def _load_model(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """PEFT would load only one adapter, and not in the shapes that AdaLoRA has saved."""
        state, resume = self._state, self._resume
        is_usual = getattr(type(self._trainer), LOAD_MODEL) is getattr(self._module.Trainer, LOAD_MODEL)
        with resume.adding():
            state.before_loading(resume.stored)
            with state.loading():
                if not (self._has_all_weights and is_usual):
                    load(*args, **kwargs)
            weights.restore(resume.tensors, {weights.MODEL: self._trainer.model})

    def _load_optimizer(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._resume.adding(), self._state.loading():
            if self._state.regroup(self._resume.stored):
                load(*args, **kwargs)

    @contextlib.contextmanager
    def _steering(self) -> Iterator[None]:
        """The Trainer has read its state, and is about to work out its position in the data from it."""
        with self._state.loading():
            yield
        trainer, resized, saved = self._trainer, self._resume.resized, self._saved_position
        self._step, control, skips = (
            trainer.state.global_step,
            trainer.control,
            self._verdict.approach.skips_data,
        )
        control.should_log = control.should_evaluate = control.should_save = False
        if not self._position.fits(saved):
            if skips and not resized:
                self._verdict.note(Severity.INEXACT, OTHER_DATA, about_data=True)
            return
        # ignore_data_skip is there to save time, and skipping in an indexed dataset takes none.
        self._skips = skips and not (trainer.args.ignore_data_skip and saved["length"] is None)
        self._hooks.replace(trainer.args, "ignore_data_skip", False)
        self._is_steered = True
        trainer.state.global_step = self._position.steer(self._step, saved, resized)

    def _stop_steering(self) -> None:
        trainer, resume = self._trainer, self._resume
        trainer.state.global_step = trainer._globalstep_last_logged = self._step
        self._position.epoch = self._saved_position["epoch"]
        if self._step > trainer.state.max_steps and not resume.resized and resume.choice.scripts != "this":
            self._verdict.other_training(f"training now ends at step {trainer.state.max_steps}")

    # Add what it forgot.

    def _after_start_up(self) -> None:
        self._awaits_epoch = self._is_steered and not self._saved_position["ended"]
        if not self._awaits_epoch:
            self._restore()
            if self._stops:
                self._take_no_step()

    def _begin_epoch(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._awaits_epoch:
            return begin(*args, **kwargs)
        self._awaits_epoch, self._is_in_resumed_epoch = False, True
        resume, start = self._resume, self._saved.get("epoch_start", {})
        if start is not None:
            # The Trainer's own resume runs the hooks again in mid-epoch, so its script may count on that.
            as_stock = resume.choice.scripts == "this" and not self._saved_position["is_read"]
            writes = start.get("writes", False)
            resume.consider_epoch_start(
                epoch_start.is_needed(self._state, start) or (as_stock and not writes), writes
            )
        if self._verdict.approach.reruns_epoch_start:
            if start:
                resume.restore_runtime(start["moment"])
            begin(*args, **kwargs)
        self._position.begin_epoch(start or None)
        self._restore()
        return self._trainer.control

    def _restore(self) -> None:
        trainer, resume, saved, position = self._trainer, self._resume, self._saved, self._saved_position
        with resume.adding():
            if not resume.resized:
                self._position.restore_evaluation(position)
            if saved.get("evaluates_with_live_workers"):  # Only state files of release 0.3.0 have this.
                workers.start(getattr(trainer.get_eval_dataloader(), "base_dataloader", None))
            resume.restore(trainer.state.global_step, self._load_again)
            seeks = self._is_steered and not resume.resized
            if seeks and self._position.reader:
                resume.expect_next_batch(self._position.reader, position["reader"])
            if seeks and (difference := self._position.go_to(position, self._skips)):
                self._verdict.note(Severity.INEXACT, difference, about_data=True)
        resume.confirm()

        control, is_last_step = trainer.control, trainer.state.global_step >= trainer.state.max_steps
        trainer._initial_global_step = saved["first_step"]
        trainer._globalstep_last_logged = saved["last_logged"]
        control.should_epoch_stop = saved["stops_epoch"] and not position["ended"]
        control.should_training_stop = saved["stops"] or is_last_step
        self._position.epoch_has_ended = position["ended"]
        self._evaluate_again()
        self._stops = trainer.control.should_training_stop

    def _load_again(self, weights_differ: bool) -> None:
        trainer, module, path = self._trainer, self._module, self._resume.choice.path
        if trainer.is_deepspeed_enabled:
            is_strict = not module._is_peft_model(trainer.model)
            module.deepspeed_load_checkpoint(trainer.model_wrapped, path, load_module_strict=is_strict)
        elif weights_differ and not self._has_all_weights:
            self._stock_load_model(path, *[trainer.model_wrapped] * trainer.is_fsdp_enabled)
        self._load_optimizer(self._stock_load_optimizer, path)

    # Compare.

    def _end_epoch(self) -> None:
        is_resumed_epoch, self._is_in_resumed_epoch = self._is_in_resumed_epoch, False
        if is_resumed_epoch and self._position.is_empty:
            # The Trainer takes an epoch that had no batch left for the end of its data.
            self._trainer.control.should_training_stop = self._stops
        elif self._position.is_empty and self._verdict.is_open and self._resume.witness:
            text = f"the data ran out, and training would have ended at step {self._step}"
            self._verdict.note(Severity.BAD, text)
            self._resume.confirm()
