"""Lightning's place in its epochs and its data."""

import contextlib
from types import ModuleType
from typing import Any

from ...checkpoints.state import loaders, plain
from ...checkpoints.state.reader import Reader
from ...checkpoints.state.training import Stored, TrainingState
from ..loop import TrainingLoop
from ..wrapping import Hooks, replaced
from . import loggers, metrics


class Place:
    def __init__(self, trainer: Any, loop: TrainingLoop) -> None:
        self.epoch_start: Stored | None = None
        self.reloaded: Stored | None = (
            None  # the start of the last epoch for which the loaders were made anew
        )
        self._trainer, self._loop = trainer, loop
        self._readers: list[Reader] = []

    def follow_loaders(self, package: ModuleType, hooks: Hooks) -> None:
        """Lightning's own iterator gets the readers. Everywhere else the loaders stay as they are."""
        kind, fit_loop = package.utilities.CombinedLoader, self._trainer.fit_loop
        original = kind.__iter__

        def iterate(combined: Any) -> Any:
            iterables = combined.flattened
            if combined is fit_loop._combined_loader:
                with self._loop.guard():
                    iterables = self.readers()
            with replaced(combined, "_flattened", iterables):
                return original(combined)

        hooks.replace(kind, "__iter__", iterate)
        if fit_loop._combined_loader is not None:  # A tuner has begun the first pass already.
            hooks.before(fit_loop, "on_run_start", self._adopt_first_pass)

    def _adopt_first_pass(self) -> None:
        fetcher = self._trainer.fit_loop._data_fetcher
        with self._loop.guard():
            iterator = fetcher.combined_loader._iterator
            iterator.iterables = self.readers()
            pairs = zip(iterator.iterables, iterator.iterators, strict=True)
            iterator.iterators = [reader.adopt(batches, fetcher.fetched) for reader, batches in pairs]

    def readers(self) -> list[Reader]:
        found = self._trainer.fit_loop._combined_loader.flattened
        if [id(each) for each in found] != [id(each.loader) for each in self._readers]:
            self._readers = [self._loop.reader(each, 1) for each in found]
        return self._readers

    def validation_loaders(self) -> list[Any]:
        return list(getattr(self._trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", ()))

    def begin_epoch(self, state: TrainingState) -> None:
        fit_loop = self._trainer.fit_loop
        self.epoch_start = {"epoch": fit_loop.epoch_progress.current.processed, **self.moment(state)}
        if fit_loop._should_reload_train_dl:
            self.reloaded = self.epoch_start

    def moment(self, state: TrainingState) -> Stored:
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        with replaced(fit_loop, "_combined_loader", None):  # The readers keep the loaders' own state.
            progress = fit_loop.state_dict()
        return {
            "progress": progress,
            "moment": state.moment(),
            "metrics": metrics.capture(trainer),
            "validates_with_live_workers": any(map(loaders.has_live_workers, self.validation_loaders())),
        }

    def capture(self) -> Stored:
        """What does not change during a validation."""
        trainer, fit_loop = self._trainer, self._trainer.fit_loop
        ahead = len(getattr(fit_loop._data_fetcher, "batches", ()))
        return {
            "epoch_start": self.epoch_start,
            "reloaded": self.reloaded,
            "readers": [each.capture(ahead) for each in self.readers()],
            "consumed": list(getattr(fit_loop._combined_loader._iterator, "_consumed", ())),
            "schedulers": [_state_of(config.scheduler) for config in trainer.lr_scheduler_configs],
            "loggers": loggers.capture(trainer),
        }


def _state_of(scheduler: Any) -> Any:
    with contextlib.suppress(plain.NotPlain):
        return plain.encode(scheduler.state_dict())
    return None
