"""The adapter for Lightning's Trainer, as `lightning.pytorch` and as `pytorch_lightning`.

It wraps the classes of Lightning's loops. A callback would cost every step several calls, and
Lightning's own progress counters are not yet up to date when a callback hears of a batch's end.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ....core.agreement import LAST_BATCH
from ... import member
from ...checkpoints import markers, search
from ...checkpoints.store import Save
from ..loop import TrainingLoop
from ..wrapping import Unsupported, replaced, require, require_version
from . import progress as lightning_progress

_OLDEST, _NEWEST_MAJOR = (2, 2), 2
_FILE = "last.ckpt"

# The loop of each trainer that is in fit(), by the trainer's id.
_loops: dict[int, "LightningLoop"] = {}


def adapt(module: ModuleType) -> None:
    package = sys.modules[module.__name__.removesuffix(".trainer.trainer")]
    require_version(_version(package), _OLDEST, _NEWEST_MAJOR)
    trainer = module.Trainer
    followed = [
        (module._TrainingEpochLoop, "on_advance_end", LightningLoop.on_batch_end),
        (module._FitLoop, "on_advance_end", LightningLoop.on_epoch_end),
        (module._EvaluationLoop, "_evaluation_step", LightningLoop.on_validation_batch),
    ]
    require(trainer, "_run", "_run_stage", "save_checkpoint")
    for owner, name, _ in followed:
        require(owner, name)

    for owner, name, then in followed:
        _follow(owner, name, then)
    _wrap(trainer, "_run_stage", LightningLoop.run_stage)
    _wrap(trainer, "save_checkpoint", LightningLoop.on_scheduled_save)
    run = trainer._run

    @functools.wraps(run)
    def _run(self: Any, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        loop = LightningLoop.around(package, self)
        if loop is None:
            return run(self, model, ckpt_path, *args, **kwargs)
        with loop.running(ckpt_path) as checkpoint:
            return run(self, model, checkpoint, *args, **kwargs)

    trainer._run = _run


def _version(package: ModuleType) -> str:
    # The package is still being imported, and `lightning.pytorch` gets its version from `lightning`.
    top = sys.modules[package.__name__.partition(".")[0]]
    return str(getattr(package, "__version__", None) or top.__version__)


def _follow(owner: Any, name: str, then: Callable[["LightningLoop"], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        loop = _loops.get(id(self.trainer))
        if loop and loop.stepping:
            then(loop)
        return result

    setattr(owner, name, wrapper)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        loop, call = _loops.get(id(self)), functools.partial(original, self, *args, **kwargs)
        return hook(loop, call, *args, **kwargs) if loop else call()

    setattr(owner, name, wrapper)


class LightningLoop(TrainingLoop):
    framework = "lightning"

    def __init__(self, ranks: member.Member, package: ModuleType, trainer: Any) -> None:
        super().__init__(ranks, _output_folder(trainer), trainer.global_rank, trainer.world_size)
        # Many runs share one folder here, and the names of Lightning's checkpoints are not ours to take.
        self.subfolder = f"hyperpod-graceful/{search.digest(self.identity.run)}"
        self.stepping = False  # not while a tuner tries its steps, nor during a save of ours
        self._package, self._trainer = package, trainer
        self._gate: Any = None  # a callback that is there until the first update
        self._updates = 0  # the step count when the last batch ended
        self._at = "batch"  # or "validation" or "epoch"

    @classmethod
    def around(cls, package: ModuleType, trainer: Any) -> "LightningLoop | None":
        ranks = member.current()
        if ranks is None or (ranks.in_loop and ranks.framework != "loop"):
            return None
        try:
            only_tunes = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
            if trainer.state.fn != "fit" or trainer.fast_dev_run or only_tunes:
                return None
            return cls(ranks, package, trainer)
        except Exception as error:
            cls.left_alone(ranks, error)
            return None

    @contextlib.contextmanager
    def running(self, scripts_choice: Any) -> Iterator[Any]:
        """Gives the value for `ckpt_path`."""
        choice, trainer = self.start(), self._trainer
        _loops[id(trainer)] = self
        try:
            yield choice.path if choice else scripts_choice
        except BaseException as error:
            if isinstance(error, SystemExit) and self.member.ending:
                # Some of these save on any exception, and all ranks have just saved.
                trainer.callbacks = [c for c in trainer.callbacks if c not in trainer.checkpoint_callbacks]
            self.raised(error)
            raise
        finally:
            del _loops[id(trainer)]
        self.finish()

    def run_stage(self, run: Callable[[], Any]) -> Any:
        trainer = self._trainer
        with self.guard():
            if self._resumed_from:
                lightning_progress.repair(trainer.fit_loop)
            self._updates = trainer.global_step
            self._gate = self._package.Callback()
            self._gate.on_before_optimizer_step = lambda *_: self.before_first_update()
            trainer.callbacks.append(self._gate)
            self.stepping = True
        try:
            return run()
        finally:
            self.stepping = False
            self._remove_gate()

    def on_batch_end(self) -> None:
        """Follows each batch, and the validation after it if there is one."""
        updates = self._trainer.global_step
        if updates != self._updates:  # or gradients are accumulating, and a checkpoint would lose them
            self._updates, self._at = updates, "batch"
            if self._gate:
                self._remove_gate()
                with self.guard():
                    self._warn_if_inexact()
            self.safe_point()

    def on_epoch_end(self) -> None:
        self._at = "epoch"
        self.safe_point()

    def on_validation_batch(self) -> None:
        trainer = self._trainer
        if not trainer.sanity_checking and trainer.global_step != self._updates:
            self._at, progress = "validation", trainer.fit_loop.epoch_loop.val_loop.batch_progress
            self.safe_point(LAST_BATCH if progress.is_last_batch else progress.current.completed)

    def on_scheduled_save(
        self, write: Callable[[], Any], filepath: Any = None, weights_only: Any = None, *_: Any, **__: Any
    ) -> None:
        resumable = not weights_only and "://" not in str(filepath) and not self._saves_in_background()
        if not (self.stepping and resumable):
            write()
            return
        target = os.path.abspath(filepath)
        folder = self.output / self.subfolder / f"points-to-{search.digest(target)}"
        self.scheduled_save(Save(folder, self.step(), "periodic", target), write)

    def step(self) -> int:
        return int(self._trainer.global_step)

    def can_save(self) -> bool:
        # An epoch's last hooks follow its last batch at once, and they need that validation's metrics.
        return self._at != "batch" or not self._trainer.fit_loop.epoch_loop.done

    def at_last_step(self) -> bool:
        trainer = self._trainer
        epochs = trainer.fit_loop.epoch_progress.current.processed
        epochs += self._at == "validation" and trainer.is_last_batch
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        return bool(0 <= trainer.max_steps <= self.step() or 0 <= trainer.max_epochs <= epochs or stops_early)

    def plan(self, reason: str) -> Save:
        return Save(self.output / self.subfolder / f"step-{self.step()}", self.step(), reason, _FILE)

    def write(self, save: Save) -> None:
        strategy = self._trainer.strategy
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self, "stepping", False))
            # The ranks wait for each other anyway, and at this barrier they would miss a rank that raised.
            stack.enter_context(replaced(strategy, "barrier", _skipping_last(strategy.barrier)))
            if self._saves_in_background():
                stack.enter_context(
                    replaced(strategy, "_checkpoint_io", strategy.checkpoint_io.checkpoint_io)
                )
            if self._at == "validation":
                stack.enter_context(lightning_progress.validation_rewound(self._trainer.fit_loop))
            self._trainer.save_checkpoint(str(save.path), weights_only=False)

    def tidy(self, save: Save, whole: bool) -> None:
        """Deletes only what we made: pointers to files that are gone, and the last drain's checkpoint."""
        if not (self.store and whole):
            return
        for folder in self.store.own[:-1]:
            marker = markers.read_if_valid(folder)
            if marker is None:
                continue
            stale = marker.reason == "periodic" and not markers.is_intact(folder, marker)
            if stale or (marker.reason == "drain" and not save.scheduled):
                self.store.delete(folder)

    def _saves_in_background(self) -> bool:
        return type(getattr(self._trainer.strategy, "_checkpoint_io", None)).__name__ == "AsyncCheckpointIO"

    def _warn_if_inexact(self) -> None:
        loaders = self._trainer.fit_loop._combined_loader.flattened
        if not all(hasattr(loader, "load_state_dict") for loader in loaders):
            text = "the DataLoader keeps no state, so a resumed epoch reads its data from the start"
            self.warn(text, protected=True)

    def _remove_gate(self) -> None:
        trainer = self._trainer
        trainer.callbacks, self._gate = [each for each in trainer.callbacks if each is not self._gate], None


def _skipping_last(barrier: Callable[..., None]) -> Callable[..., None]:
    return lambda name=None: None if name == "Trainer.save_checkpoint" else barrier(name)


def _output_folder(trainer: Any) -> str:
    """As ModelCheckpoint chooses, without the `version_N` that is new at each start."""
    folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    folders += [logger.save_dir for logger in trainer.loggers[:1]]
    local = [str(folder) for folder in folders if folder and "://" not in str(folder)]
    folder = local[0] if local else str(trainer.default_root_dir)
    if "://" in folder:
        raise Unsupported(f"{folder} is not a folder on a mounted volume")
    return folder
