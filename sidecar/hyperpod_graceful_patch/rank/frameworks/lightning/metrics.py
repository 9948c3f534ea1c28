"""What Lightning has gathered from `self.log`, which an epoch's last hooks need and no checkpoint holds."""

import sys
from typing import Any

from .... import log
from ...checkpoints.state import plain
from ...checkpoints.state.training import Stored

# By the last two, Lightning knows an epoch's first batch, at which it empties the epoch's means.
TABLES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx")
_SETTINGS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_VALUES = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")


def capture(trainer: Any) -> Stored:
    connector, epoch_loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    return {
        "tables": {name: plain.encode(getattr(connector, name)) for name in TABLES},
        "results": {
            key: _stored(each) for key, each in epoch_loop._results.items() if each.meta.sync.group is None
        },
        "validated": plain.encode(dict(getattr(epoch_loop.val_loop, "_seen_batches_per_dataloader", {}))),
    }


def sums(trainer: Any) -> dict[str, list[float]]:
    """This rank's part of each mean of the epoch."""
    results = trainer.fit_loop.epoch_loop._results.items()
    return {
        key: [float(each.value), float(getattr(each, "cumulated_batch_size", 0))]
        for key, each in results
        if each.is_tensor and each.meta.on_epoch
    }


def with_sums(stored: Stored, found: dict[str, list[float]]) -> Stored:
    """What `capture` would have given on the rank that has these sums."""
    results = dict(stored["results"])
    for key in results.keys() & found.keys():
        values = dict(results[key]["values"])
        for name, number in zip(_VALUES, found[key], strict=False):
            if name in values:
                values[name] = plain.encode(plain.decode(values[name]).fill_(number))
        results[key] = {**results[key], "values": values}
    return {**stored, "results": results}


def restore(trainer: Any, stored: Stored) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    for name, table in stored["tables"].items():
        setattr(trainer._logger_connector, name, plain.decode(table))
    getattr(epoch_loop.val_loop, "_seen_batches_per_dataloader", {}).update(plain.decode(stored["validated"]))
    epoch_loop._results.clear()
    for key, each in stored["results"].items():
        with log.suppress(AttributeError):  # The module may no longer have that metric object.
            epoch_loop._results[key] = _result(trainer, each)


def _stored(result: Any) -> Stored:
    meta = result.meta
    names = [name for name in _VALUES if hasattr(result, name) and (result.is_tensor or name != "value")]
    return {
        "settings": {
            **{name: getattr(meta, name) for name in _SETTINGS},
            "reduce_fx": meta.reduce_fx.__name__,
        },
        "sync": {"_should": bool(meta.sync.should), "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "values": {name: plain.encode(getattr(result, name)) for name in names},
    }


def _result(trainer: Any, stored: Stored) -> Any:
    module = sys.modules[type(trainer.fit_loop.epoch_loop._results).__module__]
    # Lightning raises if a name is logged again with other settings, and ours need not equal its own.
    metadata = type("Metadata", (module._Metadata,), {"__ne__": lambda *_: False})
    meta = metadata(**stored["settings"])
    meta.sync = module._Sync(fn=trainer.strategy.reduce, **stored["sync"])
    result = module._ResultMetric(meta, stored["is_tensor"])
    if not stored["is_tensor"]:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
    for name, value in stored["values"].items():
        setattr(result, name, plain.decode(value))
    return result
