"""Lets FSDP 1 with hybrid sharding load an optimizer from a sharded checkpoint.

torch cuts that state into one piece for each rank, though FSDP then joins those of one replica only.
"""

import importlib
from collections.abc import Callable
from typing import Any

from ..checkpoints.state.training import TrainingState
from ..checkpoints.state.weights import MODEL
from ..wrapping import Hooks


def install(state: TrainingState, hooks: Hooks) -> None:
    def cut(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for each in state.parts.roots()[MODEL].modules():
            if "HYBRID" in getattr(vars(each).get("sharding_strategy"), "name", ""):
                group = each.process_group
                return original(
                    *args, **{**kwargs, "rank": group.rank(), "world_size": group.size(), "pg": group}
                )
        return original(*args, **kwargs)

    loading = importlib.import_module("torch.distributed.checkpoint.optimizer")
    if hasattr(loading, "_create_chunk_sharded_tensor"):
        hooks.wrap(loading, "_create_chunk_sharded_tensor", cut)
