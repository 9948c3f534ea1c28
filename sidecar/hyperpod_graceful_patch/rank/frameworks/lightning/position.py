"""Lightning's position in its loop, its epochs and its data."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...checkpoints.state import epoch_start, plain
from ...checkpoints.state.reader import Reader
from ...checkpoints.state.training import Snapshot, Stored
from ...wrapping import Hooks, replaced
from ..trainer_loop import TrainerLoop
from . import loggers, metrics, setup

# The points of the loop at which a checkpoint's state can be taken.
BEFORE_VALIDATION, AFTER_BATCH, AFTER_EPOCH = "before-validation", "after-batch", "after-epoch"


class DataPosition:
    def __init__(self, loop: TrainerLoop, trainer: Any) -> None:
        self.at = AFTER_BATCH
        self.updates = 0  # the step count when the last batch ended
        self.is_accumulating = False  # The last batch made no update, so its gradients are still needed.
        self.is_resuming = False  # The epoch that begins next is the saved one, and no new one.
        self.epoch_start: Stored | None = None
        self.reloaded: Stored | None = None  # the start of the last epoch that made its loaders anew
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

    def begin_epoch(self, begin: Callable[[], None]) -> None:
        state, fit_loop, has_hooks = self._loop.state, self.trainer.fit_loop, setup.epoch_hooks(self.trainer)
        self.epoch_start = start = {
            "epoch": fit_loop.epoch_progress.current.processed,
            **self.loop_state(state.snapshot()),
        }
        if fit_loop._should_reload_train_dl:
            self.reloaded = start
            # The loaders are made first, or it would seem that the script's hooks make them.
            self._loop.call_framework(fit_loop.setup_data)
        if has_hooks:
            with epoch_start.watching(state, start):
                begin()

    def loop_state(self, snapshot: Snapshot) -> Stored:
        """What a validation or an epoch's hooks change, so it is taken before them."""
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        with replaced(fit_loop, "_combined_loader", None):  # The readers keep the loaders' own state.
            progress = fit_loop.state_dict()
        return {
            "progress": progress,
            "moment": snapshot.runtime,
            "metrics": metrics.capture(trainer),
            "validation": [each.between_passes() for each in self.validation_readers()],
        }

    def ahead(self) -> int:
        return len(getattr(self.trainer.fit_loop._data_fetcher, "batches", ()))

    def consumed(self) -> list[bool]:
        """Which of several loaders have run out."""
        return list(getattr(self.trainer.fit_loop._combined_loader._iterator, "_consumed", ()))

    def capture(self) -> Stored:
        """What does not change during a validation."""
        trainer, ahead = self.trainer, self.ahead()
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return {
            "at": self.at,
            "accumulating": self.is_accumulating,
            "epoch_start": self.epoch_start,
            "reloaded": self.reloaded,
            "readers": [each.capture(ahead) for each in self.readers()],
            "consumed": self.consumed(),
            "schedulers": [plain.encode_if_plain(each.state_dict()) for each in schedulers],
            "scheduler_classes": [type(each).__name__ for each in schedulers],
            "loggers": loggers.capture(trainer),
        }
