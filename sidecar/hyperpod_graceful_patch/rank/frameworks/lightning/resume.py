"""Resumes Lightning from a checkpoint of this run, by jumping there from a fresh start.

Lightning's own resume skips an epoch's first hooks, a plateau scheduler's step and sometimes a
validation, differently in each version. So the script's start-up runs as it did the first time, the
saved epoch begins as it did, and only then is everything loaded, with no sign of a restart left.
"""

import copy
import inspect
from typing import TYPE_CHECKING, Any

from ...checkpoints.checking import Resume
from ...checkpoints.state import loaders, plain
from ...checkpoints.state.reader import OTHER_DATA
from ...checkpoints.state.training import Stored, TrainingState
from ..wrapping import Hooks, replaced
from . import loggers, metrics

if TYPE_CHECKING:
    from .trainer import LightningLoop

# Where in the loop a checkpoint's state was taken.
BEFORE_VALIDATION, AFTER_BATCH, AFTER_EPOCH = "before-validation", "after-batch", "after-epoch"


class Resumption:
    def __init__(self, loop: "LightningLoop", resume: Resume, hooks: Hooks) -> None:
        self._loop, self._resume, self._trainer = loop, resume, loop.trainer
        self._saved = resume.stored["trainer"]
        self.was_accumulating = bool(self._saved["accumulating"])
        loggers.keep_folders(self._trainer, resume.of_rank_zero["trainer"]["loggers"], hooks)
        hooks.after(self._trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._load_early)

    def after_start_up(self) -> bool:
        """Follows on_train_start. Returns whether the resume is complete."""
        saved, fit_loop = self._saved, self._trainer.fit_loop
        if (reloaded := saved["reloaded"]) and reloaded["epoch"] != saved["epoch_start"]["epoch"]:
            self._go_to_start_of(reloaded)
            fit_loop._last_train_dl_reload_epoch = float("-inf")
            fit_loop.setup_data()
        if saved["at"] == AFTER_EPOCH:
            if reloaded and reloaded["epoch"] == saved["epoch_start"]["epoch"]:
                self._go_to_start_of(reloaded)
                fit_loop.setup_data()
            self._load()
            return True
        self._go_to_start_of(saved["epoch_start"])
        return False

    def in_epoch(self, fetcher: Any) -> bool:
        """Follows the saved epoch's first hooks. Returns whether its batch still has to be ended."""
        self._load()
        saved, progress = self._saved, self._trainer.fit_loop.epoch_loop.batch_progress
        readers = self._loop.place.readers()
        if self._data_fits(readers):
            for reader, stored in zip(readers, saved["readers"], strict=True):
                reader.go_to(stored)
        else:
            self._skip_as_many(readers, progress)
        iter(fetcher)
        if self._data_fits(readers) and saved["consumed"]:
            fetcher.combined_loader._iterator._consumed = list(saved["consumed"])
        return bool(saved["at"] == BEFORE_VALIDATION)

    def _skip_as_many(self, readers: list[Any], progress: Any) -> None:
        """With other data the epoch goes on after as many batches, or ends if it has no more than those."""
        done = min(progress.current.completed, self._trainer.num_training_batches)
        current = progress.current
        current.ready = current.started = current.processed = current.completed = done
        progress.is_last_batch = done == self._trainer.num_training_batches
        for reader in readers:
            length = reader.length()
            reader.skip(done % length if length else done)

    def _data_fits(self, readers: list[Any]) -> bool:
        same = [each.length() for each in readers] == [each["length"] for each in self._saved["readers"]]
        if not (same or self._resume.resized):
            self._resume.inexact(OTHER_DATA)
        return same and not self._resume.resized

    def _go_to_start_of(self, epoch: Stored) -> None:
        self._set_progress(epoch["progress"])
        self._state().restore_moment(epoch["moment"], self._resume.same_rank)
        metrics.restore(self._trainer, epoch["metrics"])

    def _load_early(self) -> None:
        """A module's own on_load_checkpoint may reshape it, which must come before it is wrapped."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        hook = type(trainer.lightning_module).on_load_checkpoint
        is_own = not hook.__module__.startswith(("lightning.", "pytorch_lightning."))
        if is_own and not self._loop.is_sharded:
            with self._resume.loading():
                self._read_checkpoint()
                self._restore_model()
            connector._loaded_checkpoint, connector._ckpt_path = {}, None

    def _load(self) -> None:
        trainer, resume, state, saved = self._trainer, self._resume, self._state(), self._saved
        connector = trainer._checkpoint_connector
        with resume.loading():
            self._read_checkpoint()
            self._restore_model()
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            state.regroup(resume.stored)
            connector.restore_optimizers_and_schedulers()
            for config, stored in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=False):
                if stored is not None:
                    config.scheduler.load_state_dict(plain.decode(stored))
        # ModelCheckpoint never deletes the file that `ckpt_path` names, which an undisturbed run would.
        connector._loaded_checkpoint, connector._ckpt_path = {}, None
        self._set_progress(saved["progress"])
        if saved["validates_with_live_workers"]:
            for loader in self._loop.place.validation_loaders():
                loaders.start_workers(loader)
        resume.restore(state)
        metrics.restore(trainer, saved["metrics"])
        loggers.restore(trainer, saved["loggers"])
        readers = self._loop.place.readers()
        if self._data_fits(readers):
            for reader, stored in zip(readers, saved["readers"], strict=True):
                reader.restore(stored, between_passes=saved["at"] == AFTER_EPOCH)
        if resume.choice.finished_elsewhere and not trainer.early_stopping_callbacks:
            trainer.should_stop = False  # A stop at a time limit expects the next job to go on.
        resume.check(state, self._loop.step())
        self._loop.place.epoch_start, self._loop.place.reloaded = saved["epoch_start"], saved["reloaded"]

    def _read_checkpoint(self) -> None:
        start = self._trainer._checkpoint_connector.resume_start
        # Hyperparameters such as a Path are not weights, and this run wrote the file itself.
        trusted = {"weights_only": False} if "weights_only" in inspect.signature(start).parameters else {}
        start(self._resume.choice.path, **trusted)

    def _restore_model(self) -> None:
        # A script may leave frozen weights out of its checkpoints. The check tells of any that matter.
        with replaced(self._trainer.lightning_module, "_strict_loading", False):
            self._trainer._checkpoint_connector.restore_model()

    def _set_progress(self, stored: Any) -> None:
        fit_loop = self._trainer.fit_loop
        fit_loop.load_state_dict(copy.deepcopy(stored))
        epoch_loop = fit_loop.epoch_loop
        for loop in (
            fit_loop,
            epoch_loop,
            *(each for each in vars(epoch_loop).values() if hasattr(each, "_restarting")),
        ):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False

    def _state(self) -> TrainingState:
        if self._loop.state is None:
            self._resume.reject("hyperpod-graceful could not look at the trainer")
        return self._loop.state
