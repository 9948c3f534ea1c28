"""What we read from how a Lightning trainer has been set up."""

from typing import Any

from ...checkpoints.state import objects, weights
from ...checkpoints.state.training import Parts
from ...errors import Unsupported

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAFSDPStrategy"}
# These only show progress, or go by the clock and keep their own state.
_NO_STATE = {"ProgressBar", "ModelSummary", "Timer", "ThroughputMonitor", "DeviceStatsMonitor"}
_NOT_STATE = (
    "_current_fx_name",
    "_metric_attributes",
    "_strict_loading",
    "_restarting",
    "callbacks",
    "_computed",
)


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
    plugin = getattr(strategy, "_checkpoint_io", None)
    if saves_in_background(trainer):
        plugin = plugin.checkpoint_io  # type: ignore[union-attr]
    for owner in filter(None, (trainer, strategy, plugin)):
        saving = getattr(owner.save_checkpoint, "__func__", owner.save_checkpoint)
        if not _is_lightnings(saving):
            raise Unsupported(f"{type(owner).__name__} saves in a way of its own, which we cannot vouch for")


def saves_in_background(trainer: Any) -> bool:
    return type(getattr(trainer.strategy, "_checkpoint_io", None)).__name__ == "AsyncCheckpointIO"


def is_sharded(trainer: Any) -> bool:
    return bool(_names(trainer.strategy) & _SHARDING)


def parts(trainer: Any, ours: Any, sharded: bool) -> Parts:
    """`ours` is a callback that is not the script's."""

    def roots() -> dict[str, Any]:
        found = {
            weights.MODEL: trainer.lightning_module,
            "trainer": trainer,
            "datamodule": trainer.datamodule,
        }
        for callback in trainer.callbacks:
            if callback is not ours and not _names(callback) & _NO_STATE:
                objects.add_root(found, callback)
        return found

    def frameworks_own() -> list[Any]:
        loops = [trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return [*loops, *schedulers, trainer.strategy, trainer.profiler, *trainer.loggers]

    return Parts(roots, lambda: list(trainer.optimizers), frameworks_own, sharded, _NOT_STATE)


def _is_lightnings(function: Any) -> bool:
    return getattr(function, "__module__", "").partition(".")[0] in _PACKAGES


def _names(value: Any) -> set[str]:
    return {each.__name__ for each in type(value).__mro__}
