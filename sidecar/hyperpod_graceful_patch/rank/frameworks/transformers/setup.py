"""What we read from how a Trainer has been set up."""

import dataclasses
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...checkpoints import recipe
from ...checkpoints.recipe import Kind
from ...checkpoints.state import libraries, loaders, objects, weights
from ...checkpoints.state.training import Parts
from ...errors import Unsupported
from .. import deepspeed_internals, torch_internals

# The arguments that bear on the result. The others are about logging, saving and speed.
_ARGUMENTS = {
    Kind.FIRM: (
        *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
        *("optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
        *("label_smoothing_factor", "neftune_noise_alpha", "load_best_model_at_end", "metric_for_best_model"),
    ),
    Kind.TYPED: ("seed", "data_seed", "optim", "bf16", "fp16", "dataloader_drop_last"),
    Kind.OF_SIZE: ("per_device_train_batch_size", "gradient_accumulation_steps"),
}
_LOGGING = ("logging_steps", "eval_steps", "save_steps")


def vouch_for(module: ModuleType, trainer: Any, trial: Any) -> None:
    if trial is not None:
        raise Unsupported("it is a hyperparameter search")
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise Unsupported("Transformers cannot resume a model that from_pretrained has sharded")
    if hasattr(trainer.model, "hf_device_map") and "disk" in (trainer.model.hf_device_map or {}).values():
        raise Unsupported("part of the model is offloaded to disk")
    # Transformers refuses to load any checkpoint with a torch that it takes for unsafe.
    getattr(module, "check_torch_load_is_safe", lambda: None)()
    if trainer.is_deepspeed_enabled:
        deepspeed_internals.DEEPSPEED.verify()
    if trainer.is_fsdp_enabled:
        torch_internals.FSDP.verify()


def warnings(args: Any, batches_in_epoch: int | None) -> Iterator[str]:
    if args.save_only_model:
        yield "with save_only_model, the script's own checkpoints cannot be resumed from"
    if args.ignore_data_skip and batches_in_epoch is None:
        yield "with ignore_data_skip, a resume of a stream will not be exact"
    is_uneven = (batches_in_epoch or 1) % args.gradient_accumulation_steps
    if is_uneven and sys.modules["transformers"].__version__.startswith("4.46."):
        yield "in Transformers 4.46 a step can span two epochs, so a resume may not be exact"


def engine(trainer: Any) -> Any:
    return trainer.model_wrapped if trainer.is_deepspeed_enabled else None


def needs_same_ranks(trainer: Any) -> bool:
    """ZeRO loads a checkpoint only on as many ranks as saved it, unless it is a universal one."""
    if not trainer.is_deepspeed_enabled:
        return False
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    is_universal = config.get("checkpoint", {}).get("load_universal")
    return bool(config.get("zero_optimization", {}).get("stage") and not is_universal)


def of_recipe(module: ModuleType, trainer: Any) -> recipe.Settings:
    args = trainer.args
    found = {name: (kind, getattr(args, name, None)) for kind, names in _ARGUMENTS.items() for name in names}
    # At a constant rate, a longer run takes the same steps as a shorter one.
    if args.lr_scheduler_type != "constant" or trainer.lr_scheduler is not None:
        found |= {name: (Kind.FIRM, getattr(args, name)) for name in ("max_steps", "num_train_epochs")}
    found["the number of rows"] = Kind.OF_SIZE, loaders.length(trainer.train_dataset)
    if groups := getattr(trainer.optimizer, "param_groups", ()):  # The script has made an optimizer itself.
        found["the optimizer's rate"] = Kind.FIRM, groups[0].get("initial_lr", groups[0]["lr"])
    known = {each.name for each in dataclasses.fields(module.TrainingArguments)}
    names = [each.name for each in dataclasses.fields(args)]
    added = {name: getattr(args, name, None) for name in names if name not in known}
    numbers = recipe.of_numbers({"args": added, **roots(trainer)}, [getattr(args, name) for name in _LOGGING])
    return {**found, **recipe.of_model(trainer.model), **numbers}


def roots(trainer: Any) -> dict[str, Any]:
    found = {weights.MODEL: trainer.model, "trainer": trainer}
    for callback in trainer.callback_handler.callbacks:
        # Most built-in callbacks only print and report, so they have no state to keep.
        is_built_in = type(callback).__module__.startswith("transformers.")
        if not is_built_in or libraries.declared(type(callback)).state:
            objects.add_root(found, callback)
    return found


def parts(trainer: Any) -> Parts:
    def frameworks_own() -> list[Any]:
        names = ("model_wrapped", "deepspeed", "accelerator", "args", "state", "control", "processing_class")
        found = [getattr(trainer, name, None) for name in (*names, "data_collator")]
        return [each for each in found if each is not trainer.model]

    sharded = bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    return Parts(
        lambda: roots(trainer),
        lambda: [trainer.optimizer],
        lambda: [trainer.lr_scheduler],
        frameworks_own,
        sharded,
    )


def has_epoch_hooks(module: ModuleType, trainer: Any) -> bool:
    usual = module.TrainerCallback.on_epoch_begin
    return any(
        getattr(type(each), "on_epoch_begin", None) is not usual
        for each in trainer.callback_handler.callbacks
    )
