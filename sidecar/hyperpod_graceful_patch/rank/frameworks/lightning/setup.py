"""What we read from how a Lightning trainer has been set up."""

import os
import sys
from typing import Any

from ...checkpoints import recipe
from ...checkpoints.recipe import Kind
from ...checkpoints.state import objects, optimizers, weights
from ...checkpoints.state.training import Parts
from ...errors import Unsupported
from .. import deepspeed_internals, torch_internals

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"}
# These callbacks set themselves up at an epoch's start, so their hook runs again in every resume.
_ALWAYS_STARTED = {"ProgressBar", "StochasticWeightAveraging", "GradientAccumulationScheduler"}


def output_folder(trainer: Any) -> str:
    """As ModelCheckpoint chooses, without the `version_N` that is new at each start."""
    folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
    folders += [logger.save_dir for logger in trainer.loggers[:1]]
    local = [str(folder) for folder in folders if folder and "://" not in str(folder)]
    folder = local[0] if local else str(trainer.default_root_dir)
    if "://" in folder:
        raise Unsupported(f"{folder} is not a folder on a mounted volume")
    return folder


def vouch_for(trainer: Any) -> None:
    """Raises Unsupported if saving is not Lightning's own, as with NeMo, which saves in the background."""
    strategy = trainer.strategy
    plugin = strategy._checkpoint_io
    if saves_in_background(trainer):
        plugin = plugin.checkpoint_io
    for owner in filter(None, (trainer, strategy, plugin)):
        saving = getattr(owner.save_checkpoint, "__func__", owner.save_checkpoint)
        if not _is_lightnings(saving):
            raise Unsupported(f"{type(owner).__name__} saves in a way of its own, which we cannot vouch for")
    if "DeepSpeedStrategy" in _names(strategy):
        deepspeed_internals.DEEPSPEED.verify()
    elif is_sharded(trainer):
        torch_internals.FSDP.verify()


def saves_in_background(trainer: Any) -> bool:
    return type(trainer.strategy._checkpoint_io).__name__ == "AsyncCheckpointIO"


def is_sharded(trainer: Any) -> bool:
    return bool(_names(trainer.strategy) & _SHARDING)


def engine(trainer: Any) -> Any:
    return getattr(trainer.strategy, "deepspeed_engine", None)


def parts(trainer: Any) -> Parts:
    def frameworks_own() -> list[Any]:
        loops = [trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
        return [*loops, trainer.strategy, trainer.profiler, *trainer.loggers]

    def schedulers() -> list[Any]:
        return [config.scheduler for config in trainer.lr_scheduler_configs]

    return Parts(
        lambda: _roots(trainer),
        lambda: list(trainer.optimizers),
        schedulers,
        frameworks_own,
        is_sharded(trainer),
    )


def epoch_hooks(trainer: Any) -> list[Any]:
    """The module and the callbacks that do something of their own when an epoch starts."""

    def has_hook(owner: Any) -> bool:
        definers = [each for each in type(owner).__mro__ if "on_train_epoch_start" in vars(each)]
        is_always_started = _is_lightnings(definers[0]) and _names(owner) & _ALWAYS_STARTED
        return "on_train_epoch_start" in vars(owner) or (len(definers) > 1 and not is_always_started)

    return [each for each in (*trainer.callbacks, trainer.lightning_module) if has_hook(each)]


def is_of_class(scheduler: Any, saved: list[str] | None) -> bool:
    return saved is None or type(scheduler).__name__ in saved


def recipe_at_start(trainer: Any, model: Any) -> recipe.Settings:
    torch, holders = sys.modules["torch"], {**_roots(trainer), weights.MODEL: model}
    holders |= {"hparams": model.hparams, "datamodule.hparams": getattr(trainer.datamodule, "hparams", {})}
    # Where nobody has set a seed, torch has drawn one of 64 bits.
    seed = os.environ.get("PL_GLOBAL_SEED") or (
        torch.initial_seed() if torch.initial_seed() < 2**32 else None
    )
    return {
        "the seed": (Kind.TYPED, seed),
        "precision": (Kind.TYPED, trainer.precision),
        "gradient_clip_val": (Kind.FIRM, trainer.gradient_clip_val),
        "limit_train_batches": (Kind.OF_SIZE, trainer.limit_train_batches),
        "accumulate_grad_batches": (Kind.OF_SIZE, trainer.accumulate_grad_batches),
        **recipe.of_model(model),
        **recipe.of_numbers(holders, [trainer.log_every_n_steps]),
    }


def recipe_of_optimizers(trainer: Any, was_tuned: bool) -> recipe.Settings:
    """As configure_optimizers has made them. A tuner may find another rate at each start."""
    kind, found = Kind.TYPED if was_tuned else Kind.FIRM, {}
    for number, optimizer in enumerate(map(optimizers.innermost, trainer.optimizers)):
        name = f"the {type(optimizer).__name__} optimizer{f' {number}' if number else ''}"
        found[f"optimizer {number}"] = kind, type(optimizer).__name__
        settings = {
            **optimizer.defaults,
            "lr": optimizer.param_groups[0].get("initial_lr", optimizer.param_groups[0].get("lr")),
        }
        found |= {f"{key} of {name}": (kind, x) for key, x in settings.items() if type(x) in (float, tuple)}
    # With no schedule, a longer run takes the same steps as a shorter one.
    if trainer.lr_scheduler_configs:
        found |= {name: (Kind.FIRM, getattr(trainer, name)) for name in ("max_steps", "max_epochs")}
    return found


def _roots(trainer: Any) -> dict[str, Any]:
    found = {weights.MODEL: trainer.lightning_module, "trainer": trainer, "datamodule": trainer.datamodule}
    for callback in trainer.callbacks:
        objects.add_root(found, callback)
    return found


def _is_lightnings(function: Any) -> bool:
    return getattr(function, "__module__", "").partition(".")[0] in _PACKAGES


def _names(value: Any) -> set[str]:
    return {each.__name__ for each in type(value).__mro__}
