"""The adapter for Lightning's Trainer, as `lightning.pytorch` and as `pytorch_lightning`.

It wraps methods of the one trainer's loops for the length of `fit()`. A callback would cost every step
several calls, and Lightning's progress counters are not yet up to date when it hears of a batch's end.
"""

import contextlib
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ....core.agreement import LAST_BATCH
from ... import client as rank_client
from ...checkpoints.identity import digest
from ...checkpoints.state import weights
from ...checkpoints.state.training import Stored, TrainingState
from ...checkpoints.store import Save
from ..loop import TrainingLoop
from ..wrapping import Hooks, nothing, replaced, require, require_version
from . import progress, setup
from .place import Place
from .resume import AFTER_BATCH, AFTER_EPOCH, BEFORE_VALIDATION, Resumption

_OLDEST, _NEWEST_MAJOR = (2, 2), 2
_FILE = "last.ckpt"


def adapt(module: ModuleType) -> None:
    package = sys.modules[module.__name__.removesuffix(".trainer.trainer")]
    require_version(_version(package), _OLDEST, _NEWEST_MAJOR)
    require(module.Trainer, "_run", "_run_stage", "save_checkpoint")
    require(module._FitLoop, "on_run_start", "on_advance_start", "on_advance_end", "setup_data")
    require(module._TrainingEpochLoop, "on_run_start", "on_advance_end")
    require(module._EvaluationLoop, "_evaluation_step")
    run = module.Trainer._run

    @functools.wraps(run)
    def _run(self: Any, model: Any, ckpt_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        loop = LightningLoop.around(package, self)
        if loop is None:
            return run(self, model, ckpt_path, *args, **kwargs)
        with loop.running(ckpt_path) as checkpoint:
            # Hyperparameters such as a Path are not weights, and this run wrote the file itself.
            if loop.resume and "weights_only" in inspect.signature(run).parameters:
                args, kwargs = (), {"weights_only": False}
            return run(self, model, checkpoint, *args, **kwargs)

    module.Trainer._run = _run


def _version(package: ModuleType) -> str:
    # The package is still being imported, and `lightning.pytorch` gets its version from `lightning`.
    top = sys.modules[package.__name__.partition(".")[0]]
    return str(getattr(package, "__version__", None) or top.__version__)


class LightningLoop(TrainingLoop):
    framework = "lightning"

    def __init__(self, client: rank_client.RankClient, package: ModuleType, trainer: Any) -> None:
        super().__init__(client, setup.output_folder(trainer), trainer.global_rank, trainer.world_size)
        self.trainer, self._package = trainer, package
        self.is_sharded = setup.is_sharded(trainer)
        self.place = Place(trainer, self)
        self._resumption: Resumption | None = None  # until the resume is complete
        self._gate: Any = None  # a callback that is there until the first update
        self._updates = 0  # the step count when the last batch ended
        self._accumulating = False  # the last batch made no update, so its gradients are still needed
        self._at = AFTER_BATCH
        self._before_validation: tuple[Stored, weights.Probes] | None = None
        self._unmarked: dict[
            str, float
        ] = {}  # the script's saves since the last safe point, and their seconds
        self._unmarked_step = 0
        self._in_checkpoint: tuple[set[str], weights.Probes] = (
            set(),
            {},
        )  # the model's names, as they were saved

    @classmethod
    def around(cls, package: ModuleType, trainer: Any) -> "LightningLoop | None":
        client = rank_client.current()
        if client is None or (client.in_loop and client.framework != "loop"):
            return None
        try:
            only_tunes = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
            if trainer.state.fn != "fit" or trainer.fast_dev_run or only_tunes:
                return None
            setup.vouch_for(trainer)
            return cls(client, package, trainer)
        except Exception as error:
            cls.left_alone(client, error)
            return None

    @contextlib.contextmanager
    def running(self, scripts_choice: Any) -> Iterator[Any]:
        """Gives the value for `ckpt_path`."""
        choice, trainer = self.start(scripts_choice), self.trainer
        with Hooks() as hooks:
            try:
                hooks.wrap(trainer, "_run_stage", self._run_stage)
                if self.resume and choice.state:
                    self._resumption = Resumption(self, self.resume, hooks)
                elif self.resume:
                    for name in ("_restore_modules_and_callbacks", "restore_training_state"):
                        hooks.wrap(trainer._checkpoint_connector, name, self._load_as_lightning_does)
                yield None if choice.state or choice.refuses_scripts else choice.path or scripts_choice
            except BaseException as error:
                if isinstance(error, SystemExit) and self.client.ending:
                    # Some of these save on any exception, and all ranks have just saved.
                    trainer.callbacks = [
                        c for c in trainer.callbacks if c not in trainer.checkpoint_callbacks
                    ]
                self.raised(error)
                raise
        self.finish()

    def step(self) -> int:
        return int(self.trainer.global_step)

    def can_save(self) -> bool:
        if self._before_validation and self.state:
            # A callback may have swapped averaged weights in, which must not be saved as the trained ones.
            return not weights.changed(self.state.probes(), self._before_validation[1])
        # An epoch's last hooks follow its last batch at once, so the save waits for those.
        return self._at != AFTER_BATCH or not self.trainer.fit_loop.epoch_loop.done

    def at_last_step(self) -> bool:
        trainer = self.trainer
        epochs = trainer.fit_loop.epoch_progress.current.processed
        epochs += self._at != AFTER_EPOCH and trainer.is_last_batch
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        return bool(0 <= trainer.max_steps <= self.step() or 0 <= trainer.max_epochs <= epochs or stops_early)

    def plan(self, reason: str) -> Save:
        return Save(self.private / f"step-{self.step()}", self.step(), reason, _FILE)

    def write(self, save: Save) -> None:
        strategy = self.trainer.strategy
        with Hooks() as hooks:
            # The ranks wait for each other anyway, and at this barrier they would miss a rank that raised.
            hooks.wrap(strategy, "barrier", _unless_after_saving)
            if setup.saves_in_background(self.trainer):
                hooks.replace(strategy, "_checkpoint_io", strategy.checkpoint_io.checkpoint_io)
            if self._at == BEFORE_VALIDATION:
                hooks.enter_context(progress.validation_rewound(self.trainer.fit_loop))
            self._noting_contents(self._save_checkpoint, str(save.path), weights_only=False)

    def capture(self, state: TrainingState, save: Save) -> Stored:
        names, saved = self._in_checkpoint
        aliases = weights.aliases(self.trainer.lightning_module)

        def lacking(changed: set[str]) -> set[str]:
            # The script's own checkpoint was written a few hooks ago, and those may have changed weights.
            absent = {
                path for path in changed if not self.is_sharded and names.isdisjoint(aliases.get(path, ()))
            }
            return absent | (changed & weights.changed(state.probes(), saved))

        now = self._before_validation[0] if self._before_validation else self.place.moment(state)
        stored = state.capture(save.step, now["moment"], lacking, self.client.rank, self._accumulating)
        stored["trainer"] = {**now, "moment": None, **self.place.capture(), "at": self._at}
        stored["trainer"]["accumulating"] = self._accumulating
        return stored

    def prune(self, save: Save, whole: bool) -> None:
        if self.store and whole and save.reason != "request" and not self.trace:
            self.store.prune(save, ("timer", "drain") if save.reason in ("drain", "end") else ("timer",))

    def _load_as_lightning_does(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.resume.loading() if self.resume else contextlib.nullcontext():
            return original(*args, **kwargs)

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        """Follows the start-up in which a tuner tries its own steps."""
        trainer, fit_loop, epoch_loop = self.trainer, self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop
        if self.resume and not self._resumption:
            progress.repair(fit_loop)
            self.resume.loaded("could not compare anything, since the checkpoint has no fingerprint")
        self._updates, self._save_checkpoint = trainer.global_step, trainer.save_checkpoint
        self._gate = self._package.Callback()
        self._gate.on_before_optimizer_step = lambda *_: self.before_first_update()
        trainer.callbacks.append(self._gate)
        with Hooks() as hooks:
            hooks.callback(self._remove_gate)
            hooks.wrap(trainer, "save_checkpoint", self._on_scheduled_save)
            hooks.after(fit_loop, "on_run_start", self._after_start_up)
            hooks.before(fit_loop, "on_advance_start", self._before_epoch)
            hooks.after(fit_loop, "on_advance_end", self._after_epoch)
            hooks.wrap(epoch_loop, "on_run_start", self._before_first_batch)
            hooks.wrap(epoch_loop, "on_advance_end", self._end_batch)
            hooks.wrap(epoch_loop.val_loop, "run", self._validate)
            hooks.after(epoch_loop.val_loop, "_evaluation_step", self._after_validation_batch)
            if self.keeps_state:
                self.place.follow_loaders(self._package, hooks)
            if self.trace:
                hooks.wrap(trainer._logger_connector, "on_batch_start", self._trace_batch)
            return run()

    def _after_start_up(self) -> None:
        with self.guard():
            if self.keeps_state:
                self.state = TrainingState(setup.parts(self.trainer, self._gate, self.is_sharded))
        if self._resumption and self._resumption.after_start_up():
            self._resumption, self._updates = None, self.step()

    def _before_epoch(self) -> None:
        if self.state and self.active:
            with self.guard():
                self.place.begin_epoch(self.state)

    def _before_first_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        resumption, self._resumption = self._resumption, None
        if resumption is None:
            original(fetcher)
            return
        epoch_loop = self.trainer.fit_loop.epoch_loop
        batch_has_to_end = resumption.in_epoch(fetcher)
        with replaced(epoch_loop, "_restarting", True):  # or it would start the data again
            original(fetcher)
        self._updates, self._accumulating = self.step(), resumption.was_accumulating
        if batch_has_to_end:
            self._updates -= not self._accumulating
            epoch_loop.on_advance_end(fetcher)

    def _end_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Lightning validates in here, if that is due."""
        updates = self.trainer.global_step
        self._accumulating = updates == self._updates
        if self._unmarked:
            self._mark(BEFORE_VALIDATION)
        original(fetcher)
        if self._unmarked:
            self._mark(AFTER_BATCH)
        if not self._accumulating:
            self._updates, self._at = updates, AFTER_BATCH
            if self._gate:
                self._remove_gate()
            self.safe_point()

    def _after_epoch(self) -> None:
        self._at = AFTER_EPOCH
        self.end_epoch()
        self._mark(AFTER_EPOCH)
        self.safe_point()

    def _validate(self, original: Callable[[], Any]) -> Any:
        if self.state and self.active and not self.trainer.sanity_checking:
            with self.guard():
                self._before_validation = self.place.moment(self.state), self.state.probes()
        try:
            return original()
        finally:
            self._before_validation = None

    def _after_validation_batch(self) -> None:
        trainer = self.trainer
        if not (trainer.sanity_checking or self._accumulating):
            self._at, batches = BEFORE_VALIDATION, trainer.fit_loop.epoch_loop.val_loop.batch_progress
            self.safe_point(LAST_BATCH if batches.is_last_batch else batches.current.completed)

    def _on_scheduled_save(
        self, write: Callable[..., Any], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        call = functools.partial(write, filepath, weights_only, *args, **kwargs)
        if (
            weights_only
            or "://" in str(filepath)
            or setup.saves_in_background(self.trainer)
            or not self.active
        ):
            call()
        elif self.state:
            # It is marked at the next point from which a resume can go on, which is a few hooks away.
            began = time.monotonic()
            self._noting_contents(call)
            self._unmarked[os.path.abspath(filepath)] = time.monotonic() - began
            self._unmarked_step = self.step()
        else:
            self.scheduled_save(self._pointer(os.path.abspath(filepath)), call)

    def _mark(self, at: str) -> None:
        self._at, paths, self._unmarked = at, self._unmarked, {}
        loses_gradients = self.is_sharded and self._accumulating
        for path, seconds in paths.items():
            if self._unmarked_step == self.step() and not loses_gradients:
                self.scheduled_save(self._pointer(path), nothing, seconds)

    def _pointer(self, path: str) -> Save:
        name = digest(f"{path} {self.step()}" if self.state else path)
        return Save(self.private / f"points-to-{name}", self.step(), "periodic", path)

    def _noting_contents(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        def note(original: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            with self.guard():
                if self.state:
                    self._in_checkpoint = set(checkpoint.get("state_dict", ())), self.state.probes()
            return original(checkpoint, *args, **kwargs)

        with Hooks() as hooks:
            hooks.wrap(self.trainer.strategy, "save_checkpoint", note)
            save(*args, **kwargs)

    def _trace_batch(self, original: Callable[..., None], batch: Any, *args: Any) -> None:
        if self.trace and self.trainer.training:
            self.trace.batch(batch)
        original(batch, *args)

    def _remove_gate(self) -> None:
        trainer = self.trainer
        trainer.callbacks, self._gate = [each for each in trainer.callbacks if each is not self._gate], None


def _unless_after_saving(barrier: Callable[..., None], name: str | None = None) -> None:
    if name != "Trainer.save_checkpoint":
        barrier(name)
