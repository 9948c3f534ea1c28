"""What we know of the state in libraries' classes. A subclass inherits it.

The entries hold for the versions in docs/reference/support.md. An attribute that a version lacks is skipped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def by_class(function: F) -> F:
    """functools.cache, whose own types take no class for hashable."""
    return cast(F, functools.cache(function))


@dataclass(frozen=True)
class Declared:
    state: tuple[str, ...] = ()  # always restored; an object among them is looked into
    never: tuple[str, ...] = ()  # set up anew at each start, or true only of one process
    only: bool = False  # nothing but `state` is state
    pid: str | None = None  # holds the id of the process that made the object's generator


_NOTHING = Declared(only=True)

_TORCH = {
    "DataLoader": Declared(never=("_iterator", "_get_iterator", "__iter__", "next_iter_state")),
    "DistributedDataParallel": _NOTHING,
    "FullyShardedDataParallel": _NOTHING,
    # ZeRO-3 counts a module's calls in these.
    "Module": Declared(never=("ds_grads_remaining", "applied_pre_backward_ref_cnt")),
}
_TRANSFORMERS = {
    "Trainer": Declared(
        state=("_total_loss_scalar",),
        never=(
            *("train_dataset", "eval_dataset", "_eval_dataloaders", "_train_batch_size", "_tr_loss"),
            *("_created_lr_scheduler", "_signature_columns", "is_in_train", "current_flos"),
            *("_initial_num_input_tokens_seen", "_initial_global_step", "_globalstep_last_logged"),
            "current_gradient_accumulation_steps",
        ),
    ),
    "EarlyStoppingCallback": Declared(("early_stopping_patience_counter",)),
    "DataCollatorForLanguageModeling": Declared(pid="_generator_pid"),
}
_TRL = {
    "DPOTrainer": Declared(("ref_model", "_metrics", "_stored_metrics", "_total_train_tokens")),
    "GRPOTrainer": Declared(("ref_model", "_metrics", "_step", "_buffered_inputs")),
    "SFTTrainer": Declared(("_metrics", "_total_train_tokens")),
}
_PEFT = {
    "AdaLoraConfig": Declared(("rank_pattern",), only=True),
    "AdaLoraModel": Declared(("rankallocator", "peft_config")),
    "BaseTunerLayer": Declared(("_active_adapter", "_disable_adapters")),
    "RankAllocator": Declared(("ipt", "exp_avg_ipt", "exp_avg_unc"), only=True),
}
_LIGHTNING = {
    "LightningModule": Declared(never=("_current_fx_name", "_metric_attributes", "_strict_loading")),
    "Trainer": Declared(("should_stop", "accumulate_grad_batches"), never=("callbacks",)),
    "EarlyStopping": Declared(("wait_count", "best_score", "stopped_epoch")),
    "ModelCheckpoint": Declared(
        state=(
            *("best_k_models", "kth_best_model_path", "kth_value", "best_model_path", "best_model_score"),
            *("current_score", "last_model_path", "_last_global_step_saved", "_last_checkpoint_saved"),
        )
    ),
    "BaseFinetuning": Declared(("_internal_optimizer_metadata", "previous_backbone_lr"), ("_restarting",)),
    "StochasticWeightAveraging": Declared(("n_averaged", "_latest_update_epoch"), ("_initialized",)),
    # These only show progress, or go by the clock and keep their own state.
    **dict.fromkeys(
        ("ProgressBar", "ModelSummary", "Timer", "ThroughputMonitor", "DeviceStatsMonitor"), _NOTHING
    ),
}
_PACKAGES = {
    "deepspeed": {"DeepSpeedEngine": _NOTHING},
    "lightning": _LIGHTNING,
    "peft": _PEFT,
    "pytorch_lightning": _LIGHTNING,
    "torch": _TORCH,
    "torchmetrics": {"Metric": Declared(("_update_count",), ("_computed",))},
    "transformers": _TRANSFORMERS,
    "trl": _TRL,
}


@by_class
def declared(kind: type) -> Declared:
    tables = ((_PACKAGES.get(each.__module__.partition(".")[0], {}), each) for each in kind.__mro__)
    found = [table[each.__name__] for table, each in tables if each.__name__ in table]
    return Declared(
        tuple(name for each in found for name in each.state),
        tuple(name for each in found for name in (*each.never, each.pid) if name),
        any(each.only for each in found),
        next((each.pid for each in found if each.pid), None),
    )
