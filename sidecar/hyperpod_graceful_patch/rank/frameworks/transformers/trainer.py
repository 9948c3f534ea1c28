"""The adapter for Transformers' Trainer and its subclasses.

It wraps methods of the one trainer for the length of `train()`. That also catches a subclass's
overrides, and it costs a step less than a callback would.
"""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import client as rank_client
from ...checkpoints import writes
from ...checkpoints.fingerprint import Fingerprint
from ...checkpoints.markers import Marker
from ...checkpoints.next_step import NextStep
from ...checkpoints.saving import NotSaved
from ...checkpoints.state import epoch_start, generators
from ...checkpoints.state.training import Stored, TrainingState
from ...checkpoints.store import Save
from ...errors import Unsupported
from ...wrapping import Hooks, nothing, replaced, require, require_version
from ..loop import TrainingLoop
from ..witnessing import EvaluationCut
from . import folders, model_files, settings, tensorboard
from .place import Place
from .resume import STEP_END, Resumption, resumption

_OLDEST, _NEWEST_MAJOR = (4, 46), 5
_MOST_UPDATES_IN_A_STEP = 10


def adapt(module: ModuleType) -> None:
    trainer = module.Trainer
    require_version(sys.modules["transformers"].__version__, _OLDEST, _NEWEST_MAJOR)
    require(
        trainer, "train", STEP_END, "_save_checkpoint", "_load_rng_state", "get_batch_samples", "_evaluate"
    )
    require(trainer, "_load_callback_state", "_load_from_checkpoint", "_load_optimizer_and_scheduler")
    require(
        module.CallbackHandler, "on_train_begin", "on_pre_optimizer_step", "on_prediction_step", "on_save"
    )
    require(module, "torch", "skip_first_batches", "deepspeed_load_checkpoint", "_is_peft_model")
    folders.adapt(module)
    original = trainer.train

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loop = TransformersLoop.around(module, self, *args, **kwargs)
        if loop is None:
            return original(self, resume_from_checkpoint, *args, **kwargs)
        with loop.running(resume_from_checkpoint) as checkpoint:
            return original(self, checkpoint, *args, **kwargs)

    trainer.train = train


@functools.cache
def _allow_loading_onto_cpu_0(torch: ModuleType) -> None:
    """On several CPU ranks, version 4 loads the optimizer onto "cpu:0", which torch would refuse."""
    last = 1009  # a priority, which must differ from every other
    torch.serialization.register_package(
        last, lambda _: None, lambda data, to: data if to == "cpu:0" else None
    )


class TransformersLoop(TrainingLoop):
    framework = "transformers"
    own_folder = folders.OWN_FOLDER
    saves_in_output = True

    def __init__(
        self, client: rank_client.RankClient, module: ModuleType, trainer: Any, ignore_keys: Any
    ) -> None:
        args = trainer.args
        super().__init__(client, args.output_dir, args.process_index, args.world_size)
        self.trainer, self.ignore_keys, self._module = trainer, ignore_keys, module
        self.is_sharded = bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
        self._is_peft = module._is_peft_model(trainer.model)  # FSDP 1 will hide it
        self._rotation = folders.Rotation(module, trainer)
        self._hooks = Hooks()
        self._resumption: Resumption | None = None
        self._loss: Any = None  # the Trainer's running loss, which is a local variable before version 5
        self._evaluation: _Evaluation | None = None
        self._just_saved: Save | None = None

    @classmethod
    def around(
        cls, module: ModuleType, trainer: Any, trial: Any = None, ignore_keys_for_eval: Any = None, **_: Any
    ) -> "TransformersLoop | None":
        client = rank_client.current()
        if client is None or (client.in_loop and client.framework != "loop"):
            return None
        try:
            settings.vouch_for(module, trainer, trial)
            return cls(client, module, trainer, ignore_keys_for_eval)
        except Exception as error:
            cls.left_alone(client, error)
            return None

    @contextlib.contextmanager
    def running(self, scripts_choice: Any) -> Iterator[Any]:
        """Gives the value for `resume_from_checkpoint`."""
        with self.guard():  # before rank 0 deletes what is half-written
            scripts_choice = folders.usable(scripts_choice, self.output, self.client.say)
        own = scripts_choice and folders.without_ours(scripts_choice)
        of_recipe = functools.partial(settings.of_recipe, self._module, self.trainer)
        choice = self.start(own, settings.parts(self.trainer), of_recipe, scripts_choice)
        checkpoint = choice.path or (own if choice.skips_all else scripts_choice)
        with self._hooks:
            try:
                with self.guard():
                    if checkpoint and self.trainer.args.device.type == "cpu":
                        _allow_loading_onto_cpu_0(self._module.torch)
                    self._install()
                if self.resume:
                    self._resumption = resumption(
                        self.resume, self.state, self._module, self.place, self.ignore_keys, self._hooks
                    )
                with self.tracking():
                    yield checkpoint
            except BaseException as error:
                self.raised(error)
                raise
            self.witnessing.close()
        self.finish()

    def step(self) -> int:
        return int(self.trainer.state.global_step)

    def can_save(self) -> bool:
        # An epoch's own evaluation and save follow its last step at once, so the save waits for those.
        control, place = self.trainer.control, self.place
        epoch_ends_next = place.is_read() or control.should_epoch_stop or control.should_training_stop
        return bool(self._evaluation or place.epoch_has_ended or not epoch_ends_next)

    def at_last_step(self) -> bool:
        return bool(self.trainer.control.should_training_stop or self.step() >= self.trainer.state.max_steps)

    def obstacle(self, marker: Marker) -> str | None:
        trainer = self.trainer
        if marker.world == self.client.world or not trainer.is_deepspeed_enabled:
            return None
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        if config.get("checkpoint", {}).get("load_universal") or not config.get("zero_optimization", {}).get(
            "stage"
        ):
            return None
        return f"ZeRO loads it only on the {marker.world} ranks that saved it, and not on {self.client.world}"

    def plan(self, reason: str) -> Save:
        step, pending = self.step(), self._evaluation.pending if self._evaluation else ()
        save = Save(self.output / f"checkpoint-{step}", step, reason, pending=pending)
        # The Trainer takes the folder of its best step for the best model, whoever wrote it.
        may_be_best = pending == ("evaluate",) and self.trainer.args.metric_for_best_model
        is_best = getattr(self.trainer.state, "best_global_step", None) == step
        if self.state and (may_be_best or is_best or reason == "timer" or self.trace):
            return save.moved_to(self.private / f"step-{step}")
        return save

    def write(self, save: Save) -> None:
        args = self.trainer.args
        with self._in_its_folder(save), Hooks() as hooks:
            hooks.replace(args, "save_only_model", False)
            if self.state:  # Or the ranks would meet in a barrier, and miss one whose save has raised.
                hooks.replace(args, "save_strategy", type(args.save_strategy)("no"))
            hooks.enter_context(model_files.allowing_tied_weights(self._module))
            hooks.enter_context(self._rotation.postponed())
            if self.is_sharded:
                hooks.enter_context(writes.failing_at_the_end([(self.trainer, "_save")], self._engine()))
            if self._evaluation:  # The resumed run evaluates again, from the start.
                generators.restore(self._evaluation.generators)
            self._save_checkpoint(self.trainer.model_wrapped, None)

    def capture(self, state: TrainingState, save: Save) -> Stored:
        trainer, control, has_all_weights = self.trainer, self.trainer.control, []
        if self.store and not (save.path / self._module.TRAINER_STATE_NAME).exists():
            raise NotSaved(f"{type(trainer).__name__} did not write its state to {save.path}")

        def lacking(changed: set[str], _: Fingerprint) -> set[str]:
            if self.is_sharded:
                return changed if self._is_peft else set()
            found = model_files.lacking(self._module, trainer.model, save.path, changed)
            has_all_weights.append(bool(found) and found == changed)
            return found | model_files.frozen_heads(self._module, trainer.model)

        now = (self._evaluation and self._evaluation.snapshot) or state.snapshot()
        stored = state.capture(
            save.step, now, state.glance() if self._evaluation else now.glance, lacking, self.client.rank
        )
        stored["trainer"] = {
            "place": self._evaluation.place if self._evaluation else self.place.capture(),
            "epoch_start": self.place.epoch_start,
            "has_all_weights": any(has_all_weights),
            "loss": float(self._loss or 0.0) + (self._resumption.loss if self._resumption else 0.0),
            "first_step": getattr(trainer, "_initial_global_step", 0),
            "last_logged": trainer._globalstep_last_logged,
            "stops": control.should_training_stop and save.step < trainer.state.max_steps,
            "stops_epoch": control.should_epoch_stop,
            "tensorboard": tensorboard.folder(trainer),
        }
        return stored

    def watch(self, step: NextStep, hooks: Hooks) -> None:
        trainer = self.trainer

        def train(original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            step.batch(inputs)
            loss = original(model, inputs, *args, **kwargs)
            if trainer.accelerator.sync_gradients:
                step.end()
            return loss

        def compute_loss(
            original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if model.training:  # GRPO makes its batch in between, by generating.
                step.batch(inputs)
            return original(model, inputs, *args, **kwargs)

        hooks.wrap(trainer, "training_step", train)
        hooks.wrap(trainer, "compute_loss", compute_loss)
        step.watch_backward(trainer.accelerator, self._engine(), hooks)

    def skip_to_next_step(self, step: NextStep) -> None:
        trainer = self.trainer

        def end_epoch(*_: Any) -> Any:
            step.lacks_epoch_end = True
            self.place.end_epoch()
            return trainer.control

        step.lacks_evaluation = self._evaluation is not None
        self._hooks.replace(trainer, STEP_END, nothing)
        self._hooks.replace(trainer.callback_handler, "on_epoch_end", end_epoch)
        self._hooks.before(trainer, "store_flos", self.stop)  # The end of training begins with this.

    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        trainer, save = self.trainer, Save(folder, self.step(), "request", f"checkpoint-{self.step()}")
        save.path.mkdir(parents=True, exist_ok=True)
        self.write(save)
        self._call_on_save(save)
        stateful = {
            name: each for name, each in settings.roots(trainer).items() if hasattr(each, "state_dict")
        }
        found = {
            f"{name}'s state": each.state_dict()
            for name, each in stateful.items()
            if each is not trainer.model
        }
        return {**found, **(model_files.added(self._module, folder) if self.store else {})}

    def prune(self, save: Save, whole: bool) -> None:
        trainer, store = self.trainer, self.store
        is_usual = save.target is None
        # A save that somebody asked for deletes nothing, and nor does one of weights that are not finite.
        if not save.scheduled and (save.reason == "request" or not is_usual or (store and not store.finite)):
            self._rotation.cancel()
        self._rotation.run(store, save)
        if store and whole and save.reason != "request" and not self.trace:
            is_limited = trainer.args.save_total_limit and save.reason != "timer"
            store.prune(save, ("timer", "replaced", *(("drain", "end", "request") if is_limited else ())))
        self._just_saved = save if whole else None
        if not save.scheduled and save.reason != "timer":
            self._call_on_save(save)

    def _call_on_save(self, save: Save) -> None:
        trainer = self.trainer
        with self._in_its_folder(save), replaced(trainer.control, "should_save", False):
            self.call_framework(
                trainer.callback_handler.on_save, trainer.args, trainer.state, trainer.control
            )

    def _engine(self) -> Any:
        return self.trainer.model_wrapped if self.trainer.is_deepspeed_enabled else None

    def _log_evaluate_and_save(self, *args: Any, **kwargs: Any) -> Any:
        if not self.trainer.control.should_evaluate:
            return self._step_end(*args, **kwargs)
        with Hooks() as hooks, contextlib.suppress(EvaluationCut):
            hooks.wrap(self.trainer, "_evaluate", self._evaluate)
            return self._step_end(*args, **kwargs)

    @contextlib.contextmanager
    def _in_its_folder(self, save: Save) -> Iterator[None]:
        with Hooks() as hooks:
            if save.target:
                hooks.replace(self.trainer.args, "output_dir", str(save.folder))
                hooks.replace(self.trainer.args, "push_to_hub", False)
            yield

    def _install(self) -> None:
        trainer, handler, hooks = self.trainer, self.trainer.callback_handler, self._hooks
        # Its ranks would each stop at a step of their own, and hang.
        for callback in [
            each for each in handler.callbacks if type(each).__name__ == "JITCheckpointCallback"
        ]:
            hooks.replace(callback, "jit_manager", None)
        self.place = Place(self, self._module, trainer, hooks)
        self._step_end, self._save_checkpoint = getattr(trainer, STEP_END), trainer._save_checkpoint
        hooks.replace(trainer, STEP_END, self._on_step_end)
        hooks.replace(trainer, "_save_checkpoint", self._on_scheduled_save)
        hooks.wrap(handler, "on_train_begin", self._on_train_begin)
        hooks.wrap(handler, "on_epoch_begin", self._on_epoch_begin)
        hooks.after(handler, "on_epoch_end", self.place.end_epoch)
        hooks.after(handler, "on_epoch_end", self.end_epoch)
        hooks.after(handler, "on_prediction_step", self._on_evaluation_batch)
        hooks.after(handler, "on_save", self._reseal)
        self._first_update = hooks.enter_context(Hooks())
        self._first_update.after(handler, "on_pre_optimizer_step", self._on_first_update)
        self._doubt_own_loop()

    def _doubt_own_loop(self) -> None:
        """A subclass's own loop may not end its steps as the Trainer does. Its first updates show that."""
        trainer, updates = self.trainer, itertools.count(1)

        def on_update(*_: Any) -> None:
            if self._loss is None and next(updates) == _MOST_UPDATES_IN_A_STEP:
                why = f"{type(trainer).__name__} has a training loop of its own"
                self.left_alone(self.client, Unsupported(why))
                self.leave(why)

        if type(trainer)._inner_training_loop is not self._module.Trainer._inner_training_loop:
            hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(on_update)
            self._hooks.callback(hook.remove)

    def _on_first_update(self) -> None:
        self._first_update.close()
        self.before_first_update()

    def _on_train_begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.before_start_up()
        control = begin(*args, **kwargs)
        self.after_start_up()
        with self.guard():
            self._warn_if_inexact()
        if self._resumption:
            self._resumption.after_start_up()
        return control

    def _on_epoch_begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.place.begin_epoch(None)
        if not (self.state and self.active and settings.has_epoch_hooks(self._module, self.trainer)):
            return begin(*args, **kwargs)
        result: list[Any] = []
        with self.guard():
            start = {"moment": self.state.snapshot().moment}
            with epoch_start.watching(self.state, start):
                result.append(self.call_framework(begin, *args, **kwargs))
            self.place.epoch_start = start
        return result[0] if result else begin(*args, **kwargs)

    def _warn_if_inexact(self) -> None:
        args, length = self.trainer.args, self.place.length()
        if args.save_only_model:
            self.client.warn(
                "with save_only_model, the script's own checkpoints cannot be resumed from", True
            )
        if args.ignore_data_skip and length is None:
            self.client.warn("with ignore_data_skip, a resume of a stream will not be exact", True)
        is_uneven = (length or 1) % args.gradient_accumulation_steps
        if is_uneven and sys.modules["transformers"].__version__.startswith("4.46."):
            self.client.warn(
                "in Transformers 4.46 a step can span two epochs, so a resume may not be exact", True
            )

    def _on_step_end(
        self, loss: Any, grad_norm: Any, model: Any, trial: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._loss, self.place.epoch = loss, epoch
        if self._resumption:
            self._resumption.add_running_loss(loss)
            self.place.end_step()
        result = self._log_evaluate_and_save(loss, grad_norm, model, trial, epoch, *args, **kwargs)
        self.safe_point()
        return result

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.guard():
            self.before_evaluation()
            self._evaluation = _Evaluation(self.trainer, self.state, self.place)
        try:
            return original(*args, **kwargs)
        finally:
            self._evaluation = None

    def _on_evaluation_batch(self) -> None:
        if self._evaluation:
            self._evaluation.batches += 1
            self.safe_point(self._evaluation.batches)

    def _on_scheduled_save(self, *args: Any, **kwargs: Any) -> None:
        def write() -> None:
            with Hooks() as hooks:
                if self.active:
                    hooks.enter_context(self._rotation.postponed())
                hooks.enter_context(self.making_room([(self.trainer, "_save")]))
                self._save_checkpoint(*args, **kwargs)

        save = Save(self.output / f"checkpoint-{self.step()}", self.step(), "periodic")
        if os.path.abspath(self.trainer.args.output_dir) != str(self.output):
            self._save_checkpoint(*args, **kwargs)
        elif self.trainer.args.save_only_model and self.state:
            write()  # Without the optimizer a resume would give another model, so it is not marked.
            with self.guard():
                self._rotation.run(self.store, save)
        else:
            self.scheduled_save(save, write)

    def _reseal(self) -> None:
        save, self._just_saved = self._just_saved, None
        if save and self.store:
            with self.guard(), contextlib.suppress(OSError):
                self.store.reseal(save.folder)


class _Evaluation:
    """How things stood when an evaluation began. A save during it is of that moment."""

    def __init__(self, trainer: Any, state: TrainingState | None, place: Place) -> None:
        self.batches = 0
        self.pending = ("evaluate", "save") if trainer.control.should_save else ("evaluate",)
        self.generators = generators.of_process()
        self.place = place.capture() if state else {}  # The two loaders may share a seeded collator.
        self.snapshot = state and state.snapshot()
