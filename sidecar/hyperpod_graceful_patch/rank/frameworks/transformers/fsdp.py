"""Loads the sharded state of an optimizer under FSDP 1."""

import importlib
import os
from typing import Any

from ...checkpoints.state import optimizers


def load_optimizer(
    load: Any, plugin: Any, accelerator: Any, optimizer: Any, model: Any, folder: str, **more: Any
) -> None:
    """Accelerate would load only the entries that the new optimizer already has, and that has none."""
    path = os.path.join(folder, "optimizer_0")
    if getattr(plugin, "fsdp_version", 1) != 1 or not os.path.isdir(path):
        load(plugin, accelerator, optimizer, model, folder, **more)
        return
    wrapper = importlib.import_module("torch.distributed.fsdp").FullyShardedDataParallel
    checkpoints = importlib.import_module("torch.distributed.checkpoint")
    settings = plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config
    with wrapper.state_dict_type(model, *settings):
        reader = checkpoints.FileSystemReader(path)
        saved = checkpoints.load_sharded_optimizer_state_dict(model.state_dict(), "optimizer", reader)
        inner = optimizers.innermost(optimizer)
        optimizer.load_state_dict(wrapper.optim_state_dict_to_load(model, inner, saved["optimizer"]))
