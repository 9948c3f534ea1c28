"""The adapter for Transformers' Trainer and its subclasses.

It wraps methods of the one trainer for the length of `train()`. That also catches a subclass's
overrides, and it costs a step less than a callback would.
"""

import contextlib
import functools
import inspect
import os
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ... import member
from ...checkpoints.store import Save
from ..loop import TrainingLoop
from ..wrapping import Unsupported, replaced, require, require_version
from . import folders

_OLDEST, _NEWEST_MAJOR = (4, 46), 5
_STEP_END = "_maybe_log_save_evaluate"  # follows each optimizer step and each epoch


def adapt(module: ModuleType) -> None:
    trainer = module.Trainer
    require_version(sys.modules["transformers"].__version__, _OLDEST, _NEWEST_MAJOR)
    require(trainer, "train", _STEP_END, "_save_checkpoint", "_load_rng_state", "get_batch_samples")
    require(
        module.CallbackHandler, "on_train_begin", "on_pre_optimizer_step", "on_prediction_step", "on_save"
    )
    require(module, "torch", "np")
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


def _keeping_epoch(skip_first_batches: Callable[..., Any]) -> Callable[..., Any]:
    """Some versions of Accelerate shuffle the rest of a resumed epoch as the first, and so repeat data."""

    def skip(loader: Any, *args: Any, **kwargs: Any) -> Any:
        rest = skip_first_batches(loader, *args, **kwargs)
        if hasattr(loader, "iteration") and hasattr(rest, "iteration"):
            rest.iteration = loader.iteration
        return rest

    return skip


class TransformersLoop(TrainingLoop):
    framework = "transformers"

    def __init__(self, ranks: member.Member, module: ModuleType, trainer: Any, ignore_keys: Any) -> None:
        args = trainer.args
        super().__init__(ranks, args.output_dir, args.process_index, args.world_size)
        self._module, self._trainer, self._ignore_keys = module, trainer, ignore_keys
        self._rotation = folders.Rotation(module, trainer)
        self._hooks = contextlib.ExitStack()
        self._pending: tuple[str, ...] = ()  # what the step that it resumes from still had to do
        self._seen_step = 0
        self._epoch_has_ended = False
        self._evaluated_batches = 0
        self._random_before_evaluation: Callable[[], None] | None = None  # set while it evaluates
        self._save_is_due = False
        self._just_saved: Save | None = None

    @classmethod
    def around(
        cls, module: ModuleType, trainer: Any, trial: Any = None, ignore_keys_for_eval: Any = None, **_: Any
    ) -> "TransformersLoop | None":
        ranks = member.current()
        if ranks is None or (ranks.in_loop and ranks.framework != "loop"):
            return None
        try:
            if trial is not None:
                raise Unsupported("it is a hyperparameter search")
            if getattr(trainer, "is_distributed_loading_by_transformers", False):
                raise Unsupported("Transformers cannot resume a model that from_pretrained has sharded")
            # Transformers refuses to load any checkpoint with a torch that it takes for unsafe.
            getattr(module, "check_torch_load_is_safe", lambda: None)()
            return cls(ranks, module, trainer, ignore_keys_for_eval)
        except Exception as error:
            cls.left_alone(ranks, error)
            return None

    @contextlib.contextmanager
    def running(self, scripts_choice: Any) -> Iterator[Any]:
        """Gives the value for `resume_from_checkpoint`."""
        choice = self.start()
        checkpoint = choice.path if choice else scripts_choice
        with self._hooks:
            with self.guard():
                if choice:
                    self._pending = choice.pending
                else:
                    checkpoint = folders.usable(scripts_choice, self.output, self.say)
                if checkpoint and self._trainer.args.device.type == "cpu":
                    _allow_loading_onto_cpu_0(self._module.torch)
                self._warn_if_inexact()
                self._install(resumed=choice is not None)
            try:
                yield checkpoint
            except BaseException as error:
                self.raised(error)
                raise
        self.finish()

    def step(self) -> int:
        return int(self._trainer.state.global_step)

    def can_save(self) -> bool:
        # An epoch's own evaluation and save follow its last step at once, and a resume would skip them.
        trainer = self._trainer
        epoch_ends_next = trainer.state.epoch % 1 == 0 or trainer.control.should_training_stop
        return bool(self._random_before_evaluation) or self._epoch_has_ended or not epoch_ends_next

    def at_last_step(self) -> bool:
        return bool(
            self._trainer.control.should_training_stop or self.step() >= self._trainer.state.max_steps
        )

    def plan(self, reason: str) -> Save:
        pending: tuple[str, ...] = ()
        if self._random_before_evaluation and reason != "periodic":
            pending = ("evaluate", "save") if self._save_is_due else ("evaluate",)
        return Save(self.output / f"checkpoint-{self.step()}", self.step(), reason, pending=pending)

    def write(self, save: Save) -> None:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(trainer.args, "save_only_model", False))
            stack.enter_context(self._rotation.postponed())
            if self._random_before_evaluation:  # the resumed run evaluates again, from the start
                stack.callback(self._random_state())
                self._random_before_evaluation()
            self._save_checkpoint(trainer.model_wrapped, None)

    def tidy(self, save: Save, whole: bool) -> None:
        self._rotation.run(self.store, save)
        self._just_saved = save if whole else None
        if not save.scheduled:
            trainer = self._trainer
            with replaced(trainer.control, "should_save", False):
                self.call_framework(
                    trainer.callback_handler.on_save, trainer.args, trainer.state, trainer.control
                )

    def _warn_if_inexact(self) -> None:
        if self._trainer.args.save_only_model:
            self.warn(
                "with save_only_model, only a checkpoint saved on preemption can be resumed exactly", True
            )
        if self._trainer.args.ignore_data_skip:
            self.warn("with ignore_data_skip, a resumed run reads its data from the start of the epoch", True)

    def _install(self, resumed: bool) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        # Its ranks would each stop at a step of their own, and hang.
        for callback in [
            each for each in handler.callbacks if type(each).__name__ == "JITCheckpointCallback"
        ]:
            self._hooks.enter_context(replaced(callback, "jit_manager", None))
        self._step_end, self._save_checkpoint = getattr(trainer, _STEP_END), trainer._save_checkpoint
        self._hooks.enter_context(replaced(trainer, _STEP_END, self._on_step_end))
        self._hooks.enter_context(replaced(trainer, "_save_checkpoint", self._on_scheduled_save))
        self._after(handler, "on_prediction_step", self._on_evaluation_batch)
        self._after(handler, "on_save", self._reseal)
        self._after(handler, "on_pre_optimizer_step", self.before_first_update, once=True)
        if skip := getattr(self._module, "skip_first_batches", None):
            self._hooks.enter_context(replaced(self._module, "skip_first_batches", _keeping_epoch(skip)))
        if resumed:
            self._after(handler, "on_train_begin", self.guard()(self._skip_if_finished))
            self._after(trainer, "_load_rng_state", self.guard()(self._evaluate_again))

    def _after(self, owner: Any, name: str, then: Callable[[], None], once: bool = False) -> None:
        original, hook = getattr(owner, name), self._hooks.enter_context(contextlib.ExitStack())

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if once:
                hook.close()
            then()
            return result

        hook.enter_context(replaced(owner, name, wrapper))

    def _on_step_end(self, *args: Any, **kwargs: Any) -> Any:
        result = self._log_evaluate_and_save(*args, **kwargs)
        step = self._trainer.state.global_step
        self._epoch_has_ended, self._seen_step = step == self._seen_step, step
        self.safe_point()
        return result

    def _log_evaluate_and_save(self, *args: Any, **kwargs: Any) -> Any:
        control = self._trainer.control
        if not control.should_evaluate:
            return self._step_end(*args, **kwargs)
        self._evaluated_batches, self._save_is_due = 0, control.should_save
        with self.guard():
            self._random_before_evaluation = self._random_state()
        try:
            return self._step_end(*args, **kwargs)
        finally:
            self._random_before_evaluation = None

    def _on_evaluation_batch(self) -> None:
        if self._random_before_evaluation:
            self._evaluated_batches += 1
            self.safe_point(self._evaluated_batches)

    def _on_scheduled_save(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        # A sharded model cannot be resumed at all without its optimizer.
        sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        moved = os.path.abspath(trainer.args.output_dir) != str(self.output)
        if moved or (trainer.args.save_only_model and sharded):
            self._save_checkpoint(*args, **kwargs)
            return

        def write() -> None:
            with self._rotation.postponed() if self.active else contextlib.nullcontext():
                self._save_checkpoint(*args, **kwargs)

        self.scheduled_save(self.plan("periodic"), write)
        if trainer.args.save_only_model:
            self.forget_last_save()

    def _reseal(self) -> None:
        """The script's on_save callbacks may have removed files from the checkpoint."""
        save, self._just_saved = self._just_saved, None
        if save and self.store:
            with self.guard(), contextlib.suppress(OSError):
                self.store.commit(save)

    def _skip_if_finished(self) -> None:
        """Resumed at its last step, the Trainer would run one more."""
        trainer = self._trainer
        self._seen_step = self.step()
        if self.step() >= trainer.state.max_steps:
            trainer.control.should_training_stop = True
            self._hooks.enter_context(replaced(trainer, "get_batch_samples", lambda *_, **__: ([], None)))
            self._evaluate_again()

    def _evaluate_again(self) -> None:
        """Runs the evaluation that the save cut short, so that the best model and the seeds are as ever."""
        pending, self._pending = self._pending, ()
        if "evaluate" not in pending:
            return
        trainer, control = self._trainer, self._trainer.control
        control.should_log, control.should_evaluate, control.should_save = False, True, "save" in pending
        known = {"model": trainer.model_wrapped, "ignore_keys_for_eval": self._ignore_keys}
        known["epoch"] = int(trainer.state.epoch)
        # The other arguments only serve logging.
        _, *parameters = inspect.signature(getattr(self._module.Trainer, _STEP_END)).parameters.values()
        required = [known.get(each.name) for each in parameters if each.default is each.empty]
        self.call_framework(self._step_end, *required)

    def _random_state(self) -> Callable[[], None]:
        """Returns a function that puts the generators back as they are now."""
        torch, numpy = self._module.torch, self._module.np.random
        states = [(random.setstate, random.getstate()), (numpy.set_state, numpy.get_state())]
        states.append((torch.set_rng_state, torch.get_rng_state()))
        if torch.cuda.is_initialized():
            states.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))

        def restore() -> None:
            for put, state in states:
                put(state)

        return restore
