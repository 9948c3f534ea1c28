"""The adapter for Transformers' Trainer and its subclasses.

It wraps methods of the one trainer for the length of `train()`. That also catches a subclass's
overrides, and it costs a step less than a callback would.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ... import client as rank_client
from ...checkpoints.markers import Marker
from ...checkpoints.saving import NotSaved
from ...checkpoints.state import generators, loaders, objects, weights
from ...checkpoints.state.training import Parts, Stored, TrainingState
from ...checkpoints.store import Save
from ...errors import Unsupported
from ..loop import TrainingLoop
from ..wrapping import Hooks, replaced, require, require_version
from . import folders, model_files
from .place import Place
from .resume import STEP_END, ExactResumption, Resumption

_OLDEST, _NEWEST_MAJOR = (4, 46), 5
# Attributes of the Trainer that it sets up anew at each start, or that hold the script's data.
_NOT_STATE = (
    *("train_dataset", "eval_dataset", "_eval_dataloaders", "_train_batch_size", "_created_lr_scheduler"),
    *("_tr_loss", "_signature_columns", "is_in_train", "current_flos", "_initial_num_input_tokens_seen"),
)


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


def _vouch_for(module: ModuleType, trainer: Any, trial: Any) -> None:
    if trial is not None:
        raise Unsupported("it is a hyperparameter search")
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise Unsupported("Transformers cannot resume a model that from_pretrained has sharded")
    if hasattr(trainer.model, "hf_device_map") and "disk" in (trainer.model.hf_device_map or {}).values():
        raise Unsupported("part of the model is offloaded to disk")
    loop = getattr(trainer._inner_training_loop, "__code__", None)
    if loop and not {STEP_END, "_run_epoch", "_inner_training_loop"} & {*loop.co_names} and loop.co_names[8:]:
        raise Unsupported(f"{type(trainer).__name__} has a training loop of its own")
    # Transformers refuses to load any checkpoint with a torch that it takes for unsafe.
    getattr(module, "check_torch_load_is_safe", lambda: None)()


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
            _vouch_for(module, trainer, trial)
            return cls(client, module, trainer, ignore_keys_for_eval)
        except Exception as error:
            cls.left_alone(client, error)
            return None

    @contextlib.contextmanager
    def running(self, scripts_choice: Any) -> Iterator[Any]:
        """Gives the value for `resume_from_checkpoint`."""
        with self.guard():  # before rank 0 deletes what is half-written
            scripts_choice = folders.usable(scripts_choice, self.output, self.client.say)
        choice = self.start(scripts_choice)
        checkpoint = choice.path or (None if choice.refuses_scripts else scripts_choice)
        with self._hooks:
            try:
                with self.guard():
                    if checkpoint and self.trainer.args.device.type == "cpu":
                        _allow_loading_onto_cpu_0(self._module.torch)
                    self._install()
                if self.resume:
                    kind = ExactResumption if choice.state else Resumption
                    self._resumption = kind(self, self.resume, self._module, self._hooks)
                yield checkpoint
            except BaseException as error:
                self.raised(error)
                raise
        self.finish()

    def step(self) -> int:
        return int(self.trainer.state.global_step)

    def can_save(self) -> bool:
        if self._evaluation:
            # A callback may have swapped averaged weights in, which must not be saved as the trained ones.
            return not (self.state and weights.changed(self.state.probes(), self._evaluation.probes))
        # An epoch's own evaluation and save follow its last step at once, so the save waits for those.
        epoch_ends_next = self.trainer.state.epoch % 1 == 0 or self.trainer.control.should_training_stop
        return self.place.epoch_has_ended or not epoch_ends_next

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
        if self.keeps_state and (may_be_best or is_best or reason == "timer" or self.trace):
            return save.moved_to(self.private / f"step-{step}")
        return save

    def write(self, save: Save) -> None:
        args = self.trainer.args
        with self._in_its_folder(save), Hooks() as hooks:
            hooks.replace(args, "save_only_model", False)
            if self.keeps_state:  # Or the ranks would meet in a barrier, and miss one whose save has raised.
                hooks.replace(args, "save_strategy", type(args.save_strategy)("no"))
            hooks.enter_context(model_files.allowing_tied_weights(self._module))
            hooks.enter_context(self._rotation.postponed())
            if self._evaluation:  # The resumed run evaluates again, from the start.
                generators.restore(self._evaluation.generators)
            self._save_checkpoint(self.trainer.model_wrapped, None)

    def capture(self, state: TrainingState, save: Save) -> Stored:
        trainer, control, has_all_weights = self.trainer, self.trainer.control, []
        if self.store and not (save.path / self._module.TRAINER_STATE_NAME).exists():
            raise NotSaved(f"{type(trainer).__name__} did not write its state to {save.path}")

        def lacking(changed: set[str]) -> set[str]:
            found = (
                set()
                if self.is_sharded
                else model_files.lacking(self._module, trainer.model, save.path, changed)
            )
            has_all_weights.append(bool(found) and found == changed)
            return found if self.is_sharded else found | model_files.frozen_heads(self._module, trainer.model)

        moment = self._evaluation.moment if self._evaluation else state.moment()
        stored = state.capture(save.step, moment, lacking, self.client.rank, accumulating=not self.is_sharded)
        evaluation_loaders = getattr(trainer, "_eval_dataloaders", {}).values()
        stored["trainer"] = {
            "place": self.place.capture(),
            "has_all_weights": any(has_all_weights),
            "loss": float(self._loss or 0.0) + (self._resumption.loss if self._resumption else 0.0),
            "first_step": getattr(trainer, "_initial_global_step", 0),
            "last_logged": trainer._globalstep_last_logged,
            "stops": control.should_training_stop and save.step < trainer.state.max_steps,
            "stops_epoch": control.should_epoch_stop,
            "evaluates_with_live_workers": self._evaluation.live_workers
            if self._evaluation
            else any(map(loaders.has_live_workers, evaluation_loaders)),
        }
        return stored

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
            with self._in_its_folder(save), replaced(trainer.control, "should_save", False):
                self.call_framework(
                    trainer.callback_handler.on_save, trainer.args, trainer.state, trainer.control
                )

    def log_evaluate_and_save(self, *args: Any, **kwargs: Any) -> Any:
        if not self.trainer.control.should_evaluate:
            return self._step_end(*args, **kwargs)
        with Hooks() as hooks:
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
        hooks.after(handler, "on_train_begin", self._on_train_begin)
        hooks.after(handler, "on_epoch_end", self.place.end_epoch)
        hooks.after(handler, "on_epoch_end", self.end_epoch)
        hooks.after(handler, "on_prediction_step", self._on_evaluation_batch)
        hooks.after(handler, "on_save", self._reseal)
        self._first_update = hooks.enter_context(Hooks())
        self._first_update.after(handler, "on_pre_optimizer_step", self._on_first_update)

    def _on_first_update(self) -> None:
        self._first_update.close()
        self.before_first_update()

    def _on_train_begin(self) -> None:
        with self.guard():
            self._warn_if_inexact()
            if self.keeps_state:
                self.state = TrainingState(self._parts())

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

    def _parts(self) -> Parts:
        trainer = self.trainer

        def roots() -> dict[str, Any]:
            found = {weights.MODEL: trainer.model, "trainer": trainer}
            for callback in trainer.callback_handler.callbacks:
                # The built-in ones print and report, and start anew. Only early stopping decides something.
                kind = type(callback)
                if not kind.__module__.startswith("transformers") or "EarlyStopping" in kind.__name__:
                    objects.add_root(found, callback)
            return found

        def frameworks_own() -> list[Any]:
            names = ("model_wrapped", "deepspeed", "lr_scheduler", "accelerator", "args", "state", "control")
            found = [getattr(trainer, name, None) for name in (*names, "processing_class", "data_collator")]
            return [each for each in found if each is not trainer.model]

        return Parts(roots, lambda: [trainer.optimizer], frameworks_own, self.is_sharded, _NOT_STATE)

    def _on_step_end(
        self, loss: Any, grad_norm: Any, model: Any, trial: Any, epoch: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._loss, self.place.epoch = loss, epoch
        if self._resumption:
            self._resumption.on_step_end(loss)
            self.place.end_step()
        result = self.log_evaluate_and_save(loss, grad_norm, model, trial, epoch, *args, **kwargs)
        self.safe_point()
        return result

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.guard():
            self._evaluation = _Evaluation(self.trainer, self.state)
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
            with self._rotation.postponed() if self.active else contextlib.nullcontext():
                self._save_checkpoint(*args, **kwargs)

        save = Save(self.output / f"checkpoint-{self.step()}", self.step(), "periodic")
        if os.path.abspath(self.trainer.args.output_dir) != str(self.output):
            self._save_checkpoint(*args, **kwargs)
        elif self.trainer.args.save_only_model and self.keeps_state:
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

    def __init__(self, trainer: Any, state: TrainingState | None) -> None:
        self.batches = 0
        self.pending = ("evaluate", "save") if trainer.control.should_save else ("evaluate",)
        self.generators = generators.of_process()
        self.live_workers = any(
            map(loaders.has_live_workers, getattr(trainer, "_eval_dataloaders", {}).values())
        )
        self.moment = state.moment() if state else {}
        self.probes = state.probes() if state else {}
