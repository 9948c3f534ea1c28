"""Lightning's place in its epochs and its data."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...checkpoints.state import epoch_start, plain
from ...checkpoints.state.reader import Reader
from ...checkpoints.state.training import Snapshot, Stored, TrainingState
from ...wrapping import Hooks, replaced
from ..loop import TrainingLoop
from . import loggers, metrics, setup


class Place:
    def __init__(self, trainer: Any, loop: TrainingLoop) -> None:
        self.epoch_start: Stored | None = None
        self.reloaded: Stored | None = (
            None  # the start of the last epoch for which the loaders were made anew
        )
        self.trainer, self._loop = trainer, loop
        self._readers: list[Reader] = []
        self._validation_readers: list[Reader] = []

    def follow_loaders(self, package: ModuleType, hooks: Hooks) -> None:
        """Lightning's own iterator gets the readers. Everywhere else the loaders stay as they are."""
        kind, fit_loop = package.utilities.CombinedLoader, self.trainer.fit_loop
        original = kind.__iter__

        def iterate(combined: Any) -> Any:
            iterables = combined.flattened
            if combined is fit_loop._combined_loader:
                with self._loop.guard():
                    iterables = self.readers()
            elif combined is fit_loop.epoch_loop.val_loop._combined_loader:
                with self._loop.guard():
                    iterables = self.validation_readers()
            with replaced(combined, "_flattened", iterables):
                return original(combined)

        hooks.replace(kind, "__iter__", iterate)

    def readers(self) -> list[Reader]:
        is_remade = bool(self.trainer.reload_dataloaders_every_n_epochs)
        self._readers = self._following(self.trainer.fit_loop, self._readers, is_remade)
        return self._readers

    def validation_readers(self) -> list[Reader]:
        """A validation's random choices bear on the best model, and on early stopping."""
        loop = self.trainer.fit_loop.epoch_loop.val_loop
        self._validation_readers = self._following(loop, self._validation_readers, False)
        return self._validation_readers

    def _following(self, loop: Any, readers: list[Reader], is_remade: bool) -> list[Reader]:
        found = getattr(loop._combined_loader, "flattened", ())
        if [id(each) for each in found] == [id(each.loader) for each in readers]:
            return readers
        return [Reader(each, 1, self._loop.client.say, self._loop.guard, is_remade) for each in found]

    def begin_epoch(self, state: TrainingState, begin: Callable[[], None]) -> None:
        fit_loop, has_hooks = self.trainer.fit_loop, setup.epoch_hooks(self.trainer)
        self.epoch_start = start = {
            "epoch": fit_loop.epoch_progress.current.processed,
            **self.moment(state.snapshot()),
        }
        if fit_loop._should_reload_train_dl:
            self.reloaded = start
            self._loop.call_framework(fit_loop.setup_data)  # The new loaders are not the hooks' doing.
        if has_hooks:
            with epoch_start.watching(state, start):
                begin()

    def moment(self, snapshot: Snapshot) -> Stored:
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        with replaced(fit_loop, "_combined_loader", None):  # The readers keep the loaders' own state.
            progress = fit_loop.state_dict()
        return {
            "progress": progress,
            "moment": snapshot.moment,
            "metrics": metrics.capture(trainer),
            "validation": [each.between_passes() for each in self.validation_readers()],
        }

    def capture(self) -> Stored:
        """What does not change during a validation."""
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        ahead = len(getattr(fit_loop._data_fetcher, "batches", ()))
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return {
            "epoch_start": self.epoch_start,
            "reloaded": self.reloaded,
            "readers": [each.capture(ahead) for each in self.readers()],
            "consumed": list(getattr(fit_loop._combined_loader._iterator, "_consumed", ())),
            "schedulers": [plain.encode_if_plain(each.state_dict()) for each in schedulers],
            "scheduler_classes": [type(each).__name__ for each in schedulers],
            "loggers": loggers.capture(trainer),
        }
