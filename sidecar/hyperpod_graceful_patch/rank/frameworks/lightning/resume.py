"""Resumes Lightning. It loads its checkpoint as it always does, and we then add what that lacks.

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
from ...checkpoints.state.training import Stored, TrainingState
from ...checkpoints.trial import Severity
from ...wrapping import Hooks, nothing, replaced
from . import loggers, metrics, setup
from .place import Place

# Where in the loop a checkpoint's state was taken.
BEFORE_VALIDATION, AFTER_BATCH, AFTER_EPOCH = "before-validation", "after-batch", "after-epoch"


def trusting(function: Callable[..., Any]) -> dict[str, bool]:
    """Hyperparameters such as a Path are not weights, and this run wrote the file itself."""
    return {"weights_only": False} if "weights_only" in inspect.signature(function).parameters else {}


class Resumption:
    def __init__(self, resume: Resume, state: TrainingState, place: Place, hooks: Hooks) -> None:
        self._resume, self._state, self._place, self._trainer = resume, state, place, place.trainer
        self._saved, trainer = resume.stored["trainer"], place.trainer
        self.was_accumulating = bool(self._saved["accumulating"])
        self._loader_states: list[Any] = []  # those that Lightning would have given to stateful loaders
        epoch = self._saved["epoch_start"]["epoch"]
        is_past = 0 <= trainer.max_steps < resume.choice.step or 0 <= (trainer.max_epochs or -1) <= epoch - 1
        if is_past and resume.choice.scripts != "this":
            resume.other_training("training now ends before the step that was saved")
        loggers.keep_folders(trainer, resume.of_rank_zero["trainer"]["loggers"], hooks)
        hooks.within(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._loading_model)
        hooks.wrap(trainer._checkpoint_connector, "restore_optimizers", self._load_optimizers)

    def run(self, run: Callable[[], None]) -> None:
        """Stands for the fit loop's. A run that has no step left may still have hooks to run."""
        fit_loop = self._trainer.fit_loop
        with Hooks() as hooks:
            # The data is opened once, when the place in it is known.
            hooks.replace(Reader, "__iter__", lambda _: iter(()))
            hooks.replace(fit_loop, "_load_combined_loader_states", self._hold_loader_states)
            if self._trainer.reload_dataloaders_every_n_epochs:
                hooks.enter_context(self._as_at_last_reload())
            fit_loop.setup_data()
        with Hooks() as hooks:
            hooks.replace(type(fit_loop), "skip", False)
            hooks.replace(fit_loop, "setup_data", nothing)
            hooks.before(fit_loop, "reset", hooks.close)
            run()

    def after_start_up(self) -> bool:
        """Follows on_train_start. Returns whether the resume is complete."""
        saved, resume, start = self._saved, self._resume, self._saved["epoch_start"]
        if saved["at"] == AFTER_EPOCH:
            self._restore()
            return True
        if setup.epoch_hooks(self._trainer):
            resume.consider_epoch_start(epoch_start.is_needed(self._state, start), start.get("writes", False))
        self._set_progress(start["progress"])
        if resume.approach.reruns_epoch_start:
            resume.restore_moment(self._state, start["moment"])
            metrics.restore(self._trainer, start["metrics"])
        return False

    def begin_epoch(self, begin: Callable[[], None]) -> None:
        with Hooks() as hooks:
            for owner in () if self._resume.approach.reruns_epoch_start else setup.epoch_hooks(self._trainer):
                hooks.replace(owner, "on_train_epoch_start", nothing)
            begin()

    def in_epoch(self, fetcher: Any) -> bool:
        """Comes before the saved epoch's next batch. Returns whether its last one still has to be ended."""
        self._restore()
        iter(fetcher)
        if self._fits and self._saved["consumed"]:
            fetcher.combined_loader._iterator._consumed = list(self._saved["consumed"])
        return bool(self._saved["at"] == BEFORE_VALIDATION)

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

    def _load_again(self, weights_differ: bool) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        with replaced(trainer.lightning_module, "_strict_loading", False):
            connector.resume_start(self._resume.choice.path, **trusting(connector.resume_start))
        if weights_differ:
            trainer.strategy.load_model_state_dict(connector._loaded_checkpoint, strict=False)
        connector.restore_precision_plugin_state()
        connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = {}

    def _hold_loader_states(self) -> None:
        if self._trainer.fit_loop.restarting:
            self._loader_states = self._trainer.fit_loop._combined_loader_states_to_load

    @contextlib.contextmanager
    def _as_at_last_reload(self) -> Iterator[None]:
        """The loaders are made as they were for the saved epoch, or for the last before it that made any."""
        fit_loop, reloaded = self._trainer.fit_loop, self._saved["reloaded"]
        epoch, current = reloaded["epoch"] if reloaded else 0, fit_loop.epoch_progress.current
        if reloaded:
            self._resume.restore_moment(self._state, reloaded["moment"])
            fit_loop._last_train_dl_reload_epoch = float("-inf")
        with replaced(current, "processed", epoch), replaced(current, "completed", epoch):
            yield

    def _restore(self) -> None:
        trainer, resume, saved, place = self._trainer, self._resume, self._saved, self._place
        with resume.adding():
            self._set_progress(saved["progress"])
            self._restore_validation()
            resume.restore(self._state, trainer.global_step, self._load_again)
            for config, stored in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=False):
                if stored is not None and setup.is_of_class(config.scheduler, saved.get("scheduler_classes")):
                    config.scheduler.load_state_dict(plain.decode(stored))
            metrics.restore(trainer, saved["metrics"])
            loggers.restore(trainer, saved["loggers"])
            place.epoch_start, place.reloaded = saved["epoch_start"], saved["reloaded"]
            self._go_to_place(place.readers())
        # ModelCheckpoint never deletes the file that `ckpt_path` names, which an undisturbed run would.
        if resume.choice.scripts != "this":
            trainer._checkpoint_connector._ckpt_path = None
        resume.confirm()

    def _restore_validation(self) -> None:
        readers, saved = self._place.validation_readers(), self._saved
        for reader, stored in zip(readers, saved.get("validation", ()), strict=False):
            if reader.has_same_rows(stored) and not self._resume.resized:
                reader.restore(stored)
        for reader in readers if saved.get("validates_with_live_workers") else ():  # from release 0.3.0
            workers.start(reader.loader)

    def _go_to_place(self, readers: list[Reader]) -> None:
        resume, places = self._resume, self._saved["readers"]
        is_same = [loaders.length(each.loader) for each in readers] == [each["length"] for each in places]
        self._fits = is_same and not resume.resized
        if not (is_same or resume.resized) and resume.approach.skips_data:
            resume.note(Severity.INEXACT, OTHER_DATA, about_data=True)
        states = iter(self._loader_states)
        for reader, stored in zip(readers, places, strict=False):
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
            if is_lightnings or not resume.approach.skips_data:
                reader.trust(stored)
            elif not self._fits:
                self._skip_as_many(reader)
            elif difference := reader.seek(stored):
                resume.note(Severity.INEXACT, difference, about_data=True)

    def _skip_as_many(self, reader: Reader) -> None:
        """With other data the epoch goes on after as many batches, or ends if it has no more than those."""
        progress, length = self._trainer.fit_loop.epoch_loop.batch_progress, loaders.length(reader.loader)
        current, done = progress.current, min(progress.current.completed, self._trainer.num_training_batches)
        current.ready = current.started = current.processed = current.completed = done
        progress.is_last_batch = done == self._trainer.num_training_batches
        reader.skip(done % length if length else done)

    def _set_progress(self, stored: Stored) -> None:
        fit_loop, epoch_loop = self._trainer.fit_loop, self._trainer.fit_loop.epoch_loop
        fit_loop.load_state_dict(copy.deepcopy(stored))
        for loop in (
            fit_loop,
            epoch_loop,
            *(each for each in vars(epoch_loop).values() if hasattr(each, "_restarting")),
        ):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
            getattr(loop, "reset_restart_stage", nothing)()
