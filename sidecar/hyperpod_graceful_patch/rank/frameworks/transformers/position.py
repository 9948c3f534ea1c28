"""The Trainer's position: the epoch, how many batches of it have been trained on, and the running loss."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...checkpoints.state import loaders
from ...checkpoints.state.reader import Reader
from ...checkpoints.state.tensors import torch
from ...checkpoints.state.training import Stored
from ...wrapping import Hooks
from ..trainer_loop import TrainerLoop


class DataPosition:
    def __init__(self, loop: TrainerLoop, module: ModuleType, trainer: Any) -> None:
        self.epoch, self.batches = 0, 0
        self.epoch_has_ended = False
        self.is_empty = False  # whether this process has fetched no batch of the epoch
        self.reader: Reader | None = None
        self.epoch_start: Stored | None = None  # if the script has hooks for it; see epoch_start.py
        self._loop, self._module, self.trainer = loop, module, trainer
        self._loader: Any = None
        self._evaluation: dict[str | None, Reader] = {}  # those with persistent workers, by dataset name
        self._per_batch = 1  # how many of the reader's batches make one of the Trainer's
        self._resumed: Stored | None = None  # while the epoch that was resumed lasts
        self._repeated = 0  # batches that come once more, to be thrown away
        self._epoch_hooks = Hooks()  # for the rest of the resumed epoch

    def install(self, hooks: Hooks) -> None:
        hooks.callback(self._epoch_hooks.close)
        hooks.wrap(self.trainer, "get_train_dataloader", self._follow)
        hooks.wrap(self.trainer, "get_eval_dataloader", self._follow_evaluation)
        hooks.wrap(self.trainer, "get_batch_samples", self._fetch)
        hooks.wrap(self._module, "skip_first_batches", self._skip)

    def length(self) -> int | None:
        """The batches in an epoch, or None for a stream."""
        return loaders.length(self._loader)

    def is_read(self) -> bool:
        """Whether the epoch has no batch left, as far as that is known."""
        length = self.length()
        is_read = self.batches >= length if length else getattr(self._loader, "end_of_dataloader", False)
        return bool(is_read or (self._resumed and self._resumed["is_read"]))

    def capture(self) -> Stored:
        found = {**self.counts(), "length": self.length(), "evaluation": self.of_evaluation()}
        if self.reader:
            found["reader"] = self.reader.capture(self.ahead())
        return found

    def counts(self) -> Stored:
        return {
            "epoch": self.epoch,
            "batches": self.batches,
            "ended": self.epoch_has_ended,
            "is_read": self.is_read(),
        }

    def of_evaluation(self) -> dict[str | None, Stored]:
        return {name: each.between_passes() for name, each in self._evaluation.items()}

    def ahead(self) -> int:
        """How many of the reader's batches have not been trained on yet."""
        return self.reader.count - self.batches * self._per_batch if self.reader else 0

    def fits(self, stored: Stored) -> bool:
        """Whether the Trainer's loader is one in which that position can be found."""
        return self.reader is not None and "reader" in stored and stored["length"] == self.length()

    def steer(self, step: int, stored: Stored, resized: bool) -> int:
        """Returns the value for `global_step` from which the Trainer works out where to go on."""
        steps = -(-stored["batches"] // self.trainer.args.gradient_accumulation_steps)
        if stored["ended"]:
            return _SteeringStep(step, stored["epoch"] + 1, 0)
        self._resumed = {**stored, "resized": resized}
        return _SteeringStep(step, stored["epoch"], steps)

    def go_to(self, stored: Stored, skips: bool) -> str | None:
        """Returns how the data differs, if that shows."""
        assert self.reader
        if stored["ended"] or stored["is_read"]:
            self.reader.restore(stored["reader"], ends_pass=not stored["ended"])
            return None
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(stored["epoch"])
        if not skips:
            self.reader.trust(stored["reader"])
            return None
        # The dispatcher pads its last batch with rows of its first, so it must see the first again.
        self._repeated = int(self._is_dispatched() and self._per_batch > 1)
        return self.reader.seek(stored["reader"], self._repeated * self._per_batch)

    def restore_evaluation(self, stored: Stored) -> None:
        for name, saved in stored.get("evaluation", {}).items():
            self.trainer.get_eval_dataloader(name)
            if name in self._evaluation and self._evaluation[name].has_same_rows(saved):
                self._evaluation[name].restore(saved)

    def begin_epoch(self, start: Stored | None) -> None:
        self.epoch_has_ended, self.is_empty, self.epoch_start = False, True, start
        self.batches = self._resumed["batches"] if self._resumed else 0

    def end_epoch(self) -> None:
        self.epoch_has_ended, self._resumed, self._repeated = True, None, 0
        if self.reader:
            self.reader.end_pass()
        self._epoch_hooks.close()

    def end_step(self, epoch: int) -> None:
        self.epoch = epoch
        if self._resumed:
            self._epoch_hooks.close()

    def _follow(self, original: Callable[[], Any]) -> Any:
        self._loader = original()
        with self._loop.guard():
            return self._watched(self._loader)
        return self._loader

    def _follow_evaluation(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader, dataset = original(*args, **kwargs), next(iter((*args, *kwargs.values())), None)
        base = getattr(loader, "base_dataloader", None)
        if getattr(base, "persistent_workers", False) and "__iter__" not in vars(base):
            with self._loop.guard():
                reader = self._evaluation[dataset if isinstance(dataset, str) else None] = self._read(base, 0)
                vars(base)["__iter__"] = reader.__iter__
        return loader

    def _watched(self, loader: Any) -> Any:
        if getattr(self.trainer, "get_sp_size", lambda: 1)() > 1:
            self._loop.client.warn("with sequence parallelism, a resume may not find the exact place", True)
            return loader
        base = vars(loader).get("base_dataloader") if hasattr(loader, "__dict__") else None
        if base is None or not type(loader).__module__.startswith("accelerate"):
            self.reader = self._read(loader, 0)
            return self.reader
        # Accelerate reads one batch ahead. Its dispatcher reads on rank 0 alone, a batch for each rank.
        if self._is_dispatched() and not (loader.split_batches or getattr(loader, "submesh_tp", None)):
            self._per_batch = loader.state.num_processes
        self.reader = self._read(base, self._per_batch)
        base.__iter__ = self.reader.__iter__  # Accelerate calls it by name, and iter() does not.
        return loader

    def _read(self, loader: Any, ahead: int) -> Reader:
        return Reader(loader, ahead, self._loop.client.say, self._loop.guard)

    def _is_dispatched(self) -> bool:
        return type(self._loader).__name__ == "DataLoaderDispatcher"

    def _skip(self, original: Callable[..., Any], loader: Any, num_batches: int = 0) -> Any:
        reader, stored = self.reader, self._resumed
        if reader is None:
            return original(loader, num_batches)
        if stored is None or stored["resized"]:  # The Trainer's own count is all that there is to go by.
            self.batches = num_batches
            if loaders.length(loader) is None and stored is None:
                return self._skip_in_stream(original, reader, loader, num_batches)
            reader.skip(num_batches * self._per_batch)
        return loader

    def _skip_in_stream(self, original: Callable[..., Any], reader: Reader, loader: Any, count: int) -> Any:
        if loader is reader:
            reader.skip(count)
            return loader
        rest = self._loader = original(loader, count)
        rest.iteration = loader.iteration  # Some versions of Accelerate would shuffle it as epoch 0.
        rest.base_dataloader.__iter__ = reader.__iter__
        self._epoch_hooks.callback(setattr, self, "_loader", loader)
        return rest

    def _fetch(self, original: Callable[..., Any], batches: Any, *args: Any, **kwargs: Any) -> Any:
        if self._resumed:
            batches = self._rest_of_resumed_epoch(self._resumed, batches)
        fetched = original(batches, *args, **kwargs)
        if count := len(fetched[0]):
            self.batches, self.is_empty = self.batches + count, False
            if self._resumed:
                self._end_short_step(self._resumed, count)
            if self._loop.trace:
                self._loop.trace.batch(fetched[0])
        return fetched

    def _rest_of_resumed_epoch(self, stored: Stored, batches: Any) -> Any:
        control = self.trainer.control
        if stored["is_read"] or control.should_training_stop or control.should_epoch_stop:
            return iter(())
        if self._repeated:
            self._repeated = 0
            next(batches)
        return batches

    def _end_short_step(self, stored: Stored, count: int) -> None:
        """Before 4.57 the Trainer counts a resumed epoch's batches from 0, and so misses the epoch's end."""
        args = self.trainer.args
        is_short = self.batches == stored["length"] and count < args.gradient_accumulation_steps
        if is_short and hasattr(
            self.trainer, "set_initial_training_values"
        ):  # Version 4.46 has no short steps.
            accumulation = _EndsAt(args.gradient_accumulation_steps)
            accumulation.last = self.batches - stored["batches"]
            self._epoch_hooks.replace(args, "gradient_accumulation_steps", accumulation)


class RunningLoss:
    """The sum of the losses since the last log. Before version 5 it is a local variable of the Trainer."""

    def __init__(self) -> None:
        self.tensor: Any = None  # the Trainer's own, as it was passed at the end of the last step
        self.saved = 0.0  # the checkpoint's, until the Trainer has been given it

    def total(self) -> float:
        return float(self.tensor or 0.0) + self.saved

    def take_saved(self) -> float:
        saved, self.saved = self.saved, 0.0
        return saved

    def follow(self, tensor: Any) -> None:
        self.tensor = tensor
        if self.saved and tensor is not None:
            tensor += self.take_saved()

    def add_saved_to_batch(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps training_step, since before a step has ended only a batch's loss reaches the variable."""
        saved, loss = self.take_saved(), train(*args, **kwargs)
        return loss + torch().tensor(saved) if saved else loss  # A plain number would be rounded to 16 bits.


class _SteeringStep(int):
    """The Trainer takes the epoch from `global_step // steps`, and the steps done in it from `%`.

    That is wrong for a stream, whose epochs have no known length, and after an epoch was cut short. So
    while the Trainer works these out, `global_step` is this number, which gives the saved answers.
    """

    epoch: int
    steps: int

    def __new__(cls, step: int, epoch: int = 0, steps: int = 0) -> "_SteeringStep":
        found = super().__new__(cls, step)
        found.epoch, found.steps = epoch, steps
        return found

    def __floordiv__(self, _: int) -> int:
        return self.epoch

    def __mod__(self, _: int) -> int:
        return self.steps


class _EndsAt(int):
    """The number of batches in a step. The Trainer ends a step where `batches % this` is 0."""

    last: int

    def __rmod__(self, batches: int) -> int:
        return 0 if batches == self.last else batches % int(self)
