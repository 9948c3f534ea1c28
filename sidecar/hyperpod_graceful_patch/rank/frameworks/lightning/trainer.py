"""The adapter for Lightning's Trainer, as `lightning.pytorch` and as `pytorch_lightning`.

It wraps methods of the one trainer's loops for the length of `fit()`. A callback would cost every step
several calls, and Lightning's progress counters are not yet up to date when it hears of a batch's end.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from ....core.agreement import LAST_BATCH
from ... import client as rank_client
from ...checkpoints import recipe, writes
from ...checkpoints.fingerprint import Fingerprint, Measure
from ...checkpoints.identity import digest
from ...checkpoints.next_step import NextStep
from ...checkpoints.state import norms, weights
from ...checkpoints.state.attributes import Glance
from ...checkpoints.state.training import Snapshot, Stored, TrainingState
from ...checkpoints.store import Save
from ...wrapping import Hooks, nothing, replaced, require, require_version
from ..loop import TrainingLoop
from ..witnessing import EvaluationCut
from . import progress, setup
from .place import Place
from .resume import AFTER_BATCH, AFTER_EPOCH, BEFORE_VALIDATION, Resumption, trusting

_OLDEST, _NEWEST_MAJOR = (2, 2), 2
_FILE = "last.ckpt"
_tunings: list[bool] = []  # one for each of this process's calls that only tuned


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
        with loop.running(model, ckpt_path) as checkpoint:
            if loop.resume:
                args, kwargs = (), trusting(run)
            return run(self, model, checkpoint, *args, **kwargs)

    module.Trainer._run = _run


def _version(package: ModuleType) -> str:
    # The package is still being imported, and `lightning.pytorch` gets its version from `lightning`.
    top = sys.modules[package.__name__.partition(".")[0]]
    return str(getattr(package, "__version__", None) or top.__version__)


@dataclass(frozen=True)
class _Dump:
    """How things stood when Lightning made its last checkpoint."""

    addresses: set[int] = field(default_factory=set)  # of the tensors in its state_dict
    glance: Glance = field(default_factory=dict)
    weights: dict[str, Measure] | None = None  # if hooks run before the checkpoint is marked


class LightningLoop(TrainingLoop):
    framework = "lightning"

    def __init__(self, client: rank_client.RankClient, package: ModuleType, trainer: Any) -> None:
        super().__init__(client, setup.output_folder(trainer), trainer.global_rank, trainer.world_size)
        self.trainer, self._package = trainer, package
        self.is_sharded = setup.is_sharded(trainer)
        self.place = Place(trainer, self)
        self._resumption: Resumption | None = None  # until the resume is complete
        self._hooks = Hooks()
        self._updates = 0  # the step count when the last batch ended
        self._accumulating = False  # the last batch made no update, so its gradients are still needed
        self._at = AFTER_BATCH
        self._before_validation: tuple[Snapshot, Stored] | None = None
        self._unmarked: dict[
            str, float
        ] = {}  # the script's saves since the last safe point, and their seconds
        self._unmarked_step = 0
        self._dump = _Dump()

    @classmethod
    def around(cls, package: ModuleType, trainer: Any) -> "LightningLoop | None":
        client = rank_client.current()
        if client is None or (client.in_loop and client.framework != "loop"):
            return None
        try:
            only_tunes = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
            _tunings.extend([True] * only_tunes)
            if trainer.state.fn != "fit" or trainer.fast_dev_run or only_tunes:
                return None
            setup.vouch_for(trainer)
            return cls(client, package, trainer)
        except Exception as error:
            cls.left_alone(client, error)
            return None

    @contextlib.contextmanager
    def running(self, model: Any, scripts_choice: Any) -> Iterator[Any]:
        """Gives the value for `ckpt_path`."""
        trainer = self.trainer
        choice = self.start(
            scripts_choice, setup.parts(trainer), lambda: setup.recipe_at_start(trainer, model)
        )
        with self._hooks:
            try:
                self._install()
                with self.tracking():
                    yield choice.path or scripts_choice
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
        if self._accumulating and self.is_sharded:
            return False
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
            if self.is_sharded:
                engine, writer = setup.engine(self.trainer), (strategy.checkpoint_io, "save_checkpoint")
                hooks.enter_context(writes.failing_at_the_end([writer], engine))
            self._noting_dump(
                functools.partial(self._save_checkpoint, str(save.path), weights_only=False), False
            )

    def capture(self, state: TrainingState, save: Save) -> Stored:
        dump, named = self._dump, state.weights()

        def lacking(changed: set[str], now: Fingerprint) -> set[str]:
            absent = {
                name
                for name in changed
                if not self.is_sharded and named[name].values.data_ptr() not in dump.addresses
            }
            # The script's own checkpoint was written a few hooks ago, and those may have changed weights.
            before = now.weights if dump.weights is None else dump.weights
            return absent | {
                name for name in changed if repr(before.get(name)) != repr(now.weights.get(name))
            }

        snapshot = self._before_validation[0] if self._before_validation else state.snapshot()
        moment = self._before_validation[1] if self._before_validation else self.place.moment(snapshot)
        stored = state.capture(save.step, snapshot, dump.glance, lacking, self.client.rank)
        if not self._accumulating:  # The next step clears those of the optimizers' parameters, and no others.
            cleared = {name for groups in stored["groups"] for group in groups for name in group["params"]}
            stored["gradients"] = {n: each for n, each in stored["gradients"].items() if n not in cleared}
        stored["trainer"] = {**moment, "moment": None, **self.place.capture(), "at": self._at}
        stored["trainer"]["accumulating"] = self._accumulating
        return stored

    def watch(self, step: NextStep, hooks: Hooks) -> None:
        strategy, engine = self.trainer.strategy, setup.engine(self.trainer)

        def train(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            step.batch(args[:1])
            return original(*args, **kwargs)

        hooks.wrap(strategy, "training_step", train)
        step.watch_backward(strategy, engine, hooks)
        if not engine:
            hooks.before(strategy.precision_plugin, "_clip_gradients", step.end)

    def skip_to_next_step(self, step: NextStep) -> None:
        fit_loop = self.trainer.fit_loop

        def end_epoch() -> None:
            step.lacks_epoch_end = True
            fit_loop.epoch_progress.increment_processed()
            fit_loop.epoch_progress.increment_completed()

        step.lacks_evaluation = self._before_validation is not None
        self._hooks.replace(fit_loop, "on_advance_end", end_epoch)
        self._hooks.before(fit_loop, "on_run_end", self.stop)
        for callback in self.trainer.checkpoint_callbacks:
            self._hooks.replace(callback, "on_train_batch_end", nothing)

    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        found = self.trainer._checkpoint_connector.dump_checkpoint()
        found["callbacks"].pop("Timer", None)
        return {name: each for name, each in found.items() if name not in ("loops", "optimizer_states")}

    def prune(self, save: Save, whole: bool) -> None:
        if self.store and whole and save.reason != "request" and not self.trace:
            self.store.prune(save, ("timer", "drain") if save.reason in ("drain", "end") else ("timer",))

    def _install(self) -> None:
        trainer, hooks, connector = self.trainer, self._hooks, self.trainer._checkpoint_connector
        hooks.wrap(trainer, "_run_stage", self._run_stage)
        hooks.wrap(trainer.strategy, "setup", self._set_up_strategy)
        if self.resume:
            for name in ("_restore_modules_and_callbacks", "restore_training_state"):
                hooks.within(connector, name, self.resume.loading)
        if self.resume and self.state and self.resume.choice.state:
            self._resumption = Resumption(self.resume, self.state, self.place, hooks)
        if self.state:
            self.place.follow_loaders(self._package, hooks)
        if not trainer.strategy.restore_checkpoint_after_setup:
            hooks.before(connector, "_restore_modules_and_callbacks", self._note_model)

    def _note_model(self) -> None:
        """The script may build it only in `setup` or `configure_model`."""
        self.add_to_recipe(lambda: recipe.of_model(self.trainer.lightning_module, " after the setup"))

    def _set_up_strategy(self, set_up: Callable[..., None], *args: Any) -> None:
        if self.trainer.strategy.restore_checkpoint_after_setup:
            self._note_model()
        set_up(*args)
        self.add_to_recipe(lambda: setup.recipe_of_optimizers(self.trainer, bool(_tunings)))
        self.before_start_up()

    def _run_stage(self, run: Callable[[], Any]) -> Any:
        """Follows the start-up in which a tuner tries its own steps."""
        trainer, fit_loop, epoch_loop = self.trainer, self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop
        if self.resume and not self._resumption:
            progress.repair(fit_loop)
            self.resume.conclude(None)
        self._updates, self._save_checkpoint = trainer.global_step, trainer.save_checkpoint
        with Hooks() as hooks:
            self._first_update = hooks.enter_context(Hooks())
            self._first_update.before(
                trainer.strategy.precision_plugin, "_after_closure", self._on_first_update
            )
            hooks.wrap(trainer, "save_checkpoint", self._on_scheduled_save)
            hooks.after(fit_loop, "on_run_start", self._after_start_up)
            hooks.wrap(fit_loop, "on_advance_start", self._begin_epoch)
            hooks.after(fit_loop, "on_advance_end", self._after_epoch)
            hooks.wrap(epoch_loop, "on_run_start", self._before_first_batch)
            hooks.wrap(epoch_loop, "on_advance_end", self._end_batch)
            hooks.wrap(epoch_loop.val_loop, "run", self._validate)
            hooks.after(epoch_loop.val_loop, "_evaluation_step", self._after_validation_batch)
            if self._resumption:
                hooks.wrap(fit_loop, "run", self._resumption.run)
            if self.trace:
                hooks.wrap(trainer._logger_connector, "on_batch_start", self._trace_batch)
            return run()

    def _on_first_update(self) -> None:
        self._first_update.close()
        self.before_first_update()

    def _after_start_up(self) -> None:
        self.after_start_up()
        if self._resumption and self._resumption.after_start_up():
            self._resumption, self._updates = None, self.step()

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        calls: list[bool] = []

        def begin_once() -> None:
            if not calls:
                calls.append(True)
                self.call_framework(begin)

        if self._resumption:
            self._resumption.begin_epoch(begin_once)
        elif self.state and self.active:
            with self.guard():
                self.place.begin_epoch(self.state, begin_once)
        begin_once()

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
        if engine := setup.engine(
            self.trainer
        ):  # It accumulates across the ends of epochs, by its own count.
            self._accumulating = bool(engine.micro_steps % engine.gradient_accumulation_steps())
        if self._unmarked:
            self._mark(BEFORE_VALIDATION)
        original(fetcher)
        if self._unmarked:
            self._mark(AFTER_BATCH)
        if not self._accumulating:
            self._updates, self._at = updates, AFTER_BATCH
            self.safe_point()

    def _after_epoch(self) -> None:
        self._at = AFTER_EPOCH
        self.end_epoch()
        self._mark(AFTER_EPOCH)
        self.safe_point()

    def _validate(self, original: Callable[[], Any]) -> Any:
        if self.state and self.active and not self.trainer.sanity_checking:
            with self.guard():
                self.before_evaluation()
                self._before_validation = (snapshot := self.state.snapshot()), self.place.moment(snapshot)
        try:
            if not self.is_leaving:
                return original()
            self.witnessing.end_early()
        except EvaluationCut:
            self.trainer.fit_loop.epoch_loop.val_loop._on_evaluation_model_train()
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
        with self.making_room([(self.trainer.strategy.checkpoint_io, "save_checkpoint")]):
            self._save_for_script(call, filepath, weights_only)

    def _save_for_script(self, call: Callable[[], None], filepath: Any, weights_only: Any) -> None:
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
            self._noting_dump(call, True)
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

    def _noting_dump(self, save: Callable[[], None], is_marked_later: bool) -> None:
        def note(original: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            with self.guard():
                if self.state:
                    self._dump = _Dump(
                        set()
                        if self.is_sharded
                        else weights.addresses(
                            checkpoint.get("state_dict", {}), self.trainer.lightning_module
                        ),
                        self.state.glance(),
                        norms.measure(self.state.trained()) if is_marked_later else None,
                    )
                if self.state and is_marked_later:
                    self.state.begin_measuring(self.step())
            return original(checkpoint, *args, **kwargs)

        with Hooks() as hooks:
            hooks.wrap(self.trainer.strategy, "save_checkpoint", note)
            save()

    def _trace_batch(self, original: Callable[..., None], batch: Any, *args: Any) -> None:
        if self.trace and self.trainer.training:
            self.trace.batch(batch)
        original(batch, *args)


def _unless_after_saving(barrier: Callable[..., None], name: str | None = None) -> None:
    if name != "Trainer.save_checkpoint":
        barrier(name)
