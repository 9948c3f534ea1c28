"""At which of Lightning's methods the steps of a resume happen. They stand in their order.

Lightning's own way back into an epoch skips a plateau scheduler's step and sometimes a validation, in each
version otherwise. So after on_train_start we enter the saved epoch ourselves, with no sign of a restart.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ...checkpoints.resume import Resume
from ...checkpoints.state import epoch_start, loaders, objects, plain, workers
from ...checkpoints.state.reader import OTHER_DATA, Reader
from ...checkpoints.state.training import Stored
from ...checkpoints.trial import Severity
from ...wrapping import Hooks, nothing, replaced
from . import loggers, metrics, progress, setup
from .position import AFTER_EPOCH, BEFORE_VALIDATION, DataPosition


def trusting(function: Callable[..., Any]) -> dict[str, bool]:
    """Lets it load hyperparameters such as a Path, which is safe because this run wrote the file itself."""
    return {"weights_only": False} if "weights_only" in inspect.signature(function).parameters else {}


class StockResume:
    """For a checkpoint to which we add nothing but a repair of the progress counters."""

    def __init__(self, resume: Resume, position: DataPosition) -> None:
        self._resume, self._verdict, self._state = resume, resume.verdict, resume.state
        self._trainer, self._position = position.trainer, position

    def install(self, hooks: Hooks) -> None:
        for name in ("_restore_modules_and_callbacks", "restore_training_state"):
            hooks.within(self._trainer._checkpoint_connector, name, self._resume.loading)
        hooks.wrap(self._trainer, "_run_stage", self._run_stage)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        progress.repair(self._trainer.fit_loop)
        self._resume.conclude(None)
        return run()


class ExactResume(StockResume):
    def install(self, hooks: Hooks) -> None:
        super().install(hooks)
        trainer, resume = self._trainer, self._resume
        self._saved = resume.stored["trainer"]
        self._loader_states: list[Any] = []  # those that Lightning would have given to stateful loaders
        self._until_resumed = Hooks()
        epoch = self._saved["epoch_start"]["epoch"]
        is_past = 0 <= trainer.max_steps < resume.choice.step or 0 <= (trainer.max_epochs or -1) <= epoch - 1
        if is_past and resume.choice.scripts != "this":
            self._verdict.other_training("training now ends before the step that was saved")
        loggers.keep_folders(trainer, resume.of_rank_zero["trainer"]["loggers"], hooks)
        hooks.within(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._loading_model)
        hooks.wrap(trainer._checkpoint_connector, "restore_optimizers", self._load_optimizers)

    # Let Lightning load.

    @contextlib.contextmanager
    def _loading_model(self) -> Iterator[None]:
        with self._resume.adding():
            self._state.before_loading(self._resume.stored)
        # A script may leave frozen weights out of its checkpoints. The check tells of any that matter.
        with self._state.loading(), replaced(self._trainer.lightning_module, "_strict_loading", False):
            yield

    def _load_optimizers(self, load: Callable[[], None]) -> None:
        if self._state.regroup(self._resume.stored):
            load()

    # Add what it forgot: after the script's start-up, or else before the saved epoch's next batch.

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        fit_loop, self._position.is_resuming = self._trainer.fit_loop, True
        with self._until_resumed as hooks:
            hooks.callback(setattr, self._position, "is_resuming", False)
            hooks.wrap(fit_loop, "run", self._run_fit_loop)
            hooks.after(fit_loop, "on_run_start", self._after_start_up)
            hooks.wrap(fit_loop, "on_advance_start", self._begin_epoch)
            hooks.wrap(fit_loop.epoch_loop, "on_run_start", self._before_first_batch)
            return run()

    def _run_fit_loop(self, run: Callable[[], None]) -> None:
        fit_loop = self._trainer.fit_loop
        with Hooks() as hooks:
            # The data is opened only once, when the position in it is known.
            hooks.replace(Reader, "__iter__", lambda _: iter(()))
            hooks.replace(fit_loop, "_load_combined_loader_states", self._hold_loader_states)
            if self._trainer.reload_dataloaders_every_n_epochs:
                hooks.enter_context(self._as_at_last_reload())
            fit_loop.setup_data()
        with Hooks() as hooks:
            hooks.replace(
                type(fit_loop), "skip", False
            )  # A run with no step left may still have hooks to run.
            hooks.replace(fit_loop, "setup_data", nothing)
            hooks.before(fit_loop, "reset", hooks.close)
            run()

    def _hold_loader_states(self) -> None:
        if self._trainer.fit_loop.restarting:
            self._loader_states = self._trainer.fit_loop._combined_loader_states_to_load

    @contextlib.contextmanager
    def _as_at_last_reload(self) -> Iterator[None]:
        """The loaders are made as they were for the saved epoch, or for the last before it that made any."""
        fit_loop, reloaded = self._trainer.fit_loop, self._saved["reloaded"]
        epoch, current = reloaded["epoch"] if reloaded else 0, fit_loop.epoch_progress.current
        if reloaded:
            self._resume.restore_runtime(reloaded["moment"])
            fit_loop._last_train_dl_reload_epoch = float("-inf")
        with replaced(current, "processed", epoch), replaced(current, "completed", epoch):
            yield

    def _after_start_up(self) -> None:
        start = self._saved["epoch_start"]
        if self._saved["at"] == AFTER_EPOCH:
            self._restore()
            return
        if setup.epoch_hooks(self._trainer):
            self._resume.consider_epoch_start(
                epoch_start.is_needed(self._state, start), start.get("writes", False)
            )
        self._set_progress(start["progress"])
        if self._verdict.approach.reruns_epoch_start:
            self._resume.restore_runtime(start["moment"])
            metrics.restore(self._trainer, start["metrics"])

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        with Hooks() as hooks:
            for owner in (
                () if self._verdict.approach.reruns_epoch_start else setup.epoch_hooks(self._trainer)
            ):
                hooks.replace(owner, "on_train_epoch_start", nothing)
            begin()

    def _before_first_batch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        trainer, position, saved = self._trainer, self._position, self._saved
        epoch_loop = trainer.fit_loop.epoch_loop
        self._restore()
        iter(fetcher)
        if self._fits and saved["consumed"]:
            fetcher.combined_loader._iterator._consumed = list(saved["consumed"])
        with replaced(epoch_loop, "_restarting", True):  # Otherwise Lightning would start the data again.
            start(fetcher)
        position.is_accumulating = bool(saved["accumulating"])
        if saved["at"] == BEFORE_VALIDATION:  # The saved batch has yet to end, with its validation.
            position.updates -= not position.is_accumulating
            for callback in trainer.checkpoint_callbacks if "save" in self._resume.choice.pending else ():
                callback.on_train_batch_end(
                    trainer, trainer.lightning_module, None, None, epoch_loop.batch_idx
                )
            epoch_loop.on_advance_end(fetcher)

    def _restore(self) -> None:
        trainer, resume, saved, position = self._trainer, self._resume, self._saved, self._position
        self._until_resumed.close()
        with resume.adding():
            self._set_progress(saved["progress"])
            self._restore_validation()
            resume.restore(trainer.global_step, self._load_again)
            for config, stored in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=False):
                if stored is not None and setup.is_of_class(config.scheduler, saved.get("scheduler_classes")):
                    config.scheduler.load_state_dict(plain.decode(stored))
            metrics.restore(trainer, saved["metrics"])
            loggers.restore(trainer, saved["loggers"])
            position.epoch_start, position.reloaded = saved["epoch_start"], saved["reloaded"]
            position.updates = trainer.global_step
            self._go_to_position(position.readers())
        # ModelCheckpoint never deletes the file that `ckpt_path` names, which an undisturbed run would.
        if resume.choice.scripts != "this":
            trainer._checkpoint_connector._ckpt_path = None
        resume.confirm()  # This begins the comparison, and the witness of the first step ends it.

    def _set_progress(self, stored: Stored) -> None:
        fit_loop, epoch_loop = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        fit_loop.load_state_dict(copy.deepcopy(stored))
        inner = [each for each in vars(epoch_loop).values() if hasattr(each, "_restarting")]
        for loop in (fit_loop, epoch_loop, *inner):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
            getattr(loop, "reset_restart_stage", nothing)()

    def _restore_validation(self) -> None:
        readers, saved = self._position.validation_readers(), self._saved
        for reader, stored in zip(readers, saved.get("validation", ()), strict=False):
            if reader.has_same_rows(stored) and not self._resume.resized:
                reader.restore(stored)
        for reader in readers if saved.get("validates_with_live_workers") else ():  # stored by release 0.3.0
            workers.start(reader.loader)

    def _load_again(self, weights_differ: bool) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        with replaced(trainer.lightning_module, "_strict_loading", False):
            connector.resume_start(self._resume.choice.path, **trusting(connector.resume_start))
        if weights_differ:
            trainer.strategy.load_model_state_dict(connector._loaded_checkpoint, strict=False)
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = {}

    def _go_to_position(self, readers: list[Reader]) -> None:
        resume, verdict, positions = self._resume, self._verdict, self._saved["readers"]
        is_same = [loaders.length(each.loader) for each in readers] == [each["length"] for each in positions]
        self._fits = is_same and not resume.resized
        if not (is_same or resume.resized) and verdict.approach.skips_data:
            verdict.note(Severity.INEXACT, OTHER_DATA, about_data=True)
        states = iter(self._loader_states)
        for reader, stored in zip(readers, positions, strict=False):
            own = next(states, None) if objects.is_stateful(reader.loader) else None
            is_between = self._saved["at"] == AFTER_EPOCH
            # What we could not store, or would not restore, the loader gets from Lightning's checkpoint.
            is_lightnings = own is not None and (
                not self._fits
                or stored["own"] is None
                or (is_between and objects.is_scripts_own(type(reader.loader)))
            )
            if is_between and self._fits:
                reader.restore(stored)
            if is_lightnings:
                reader.loader.load_state_dict(own)
            if is_between:
                continue
            if self._fits:
                resume.expect_next_batch(reader, stored)
            if is_lightnings or not verdict.approach.skips_data:
                reader.trust(stored)
            elif not self._fits:
                self._skip_as_many(reader)
            elif difference := reader.seek(stored):
                verdict.note(Severity.INEXACT, difference, about_data=True)

    def _skip_as_many(self, reader: Reader) -> None:
        """With other data the epoch goes on after as many batches, or ends if it has no more than those."""
        progress, length = self._trainer.fit_loop.epoch_loop.batch_progress, loaders.length(reader.loader)
        current, done = progress.current, min(progress.current.completed, self._trainer.num_training_batches)
        current.ready = current.started = current.processed = current.completed = done
        progress.is_last_batch = done == self._trainer.num_training_batches
        reader.skip(done % length if length else done)
