"""Which of a model's tensors Transformers' own checkpoint gives back, and saving what it would refuse."""

import contextlib
import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ...checkpoints.state import weights
from ..wrapping import replaced

_LARGEST_HEAD = 2_000_000


def lacking(module: ModuleType, model: Any, checkpoint: Path, changed: set[str]) -> set[str]:
    """Those of the changed tensors that loading the checkpoint would not restore."""
    is_peft, aliases = module._is_peft_model(model), weights.aliases(model)
    if is_peft:
        missing = changed - _in_adapter(aliases, model.active_adapters[0], checkpoint)
    else:
        stored = _names(checkpoint, "model*.safetensors")
        if any(checkpoint.glob("pytorch_model*.bin")):
            stored = set(model.state_dict())
        missing = {path for path in changed if stored.isdisjoint(aliases.get(path, ()))}
    # The files of a wrapper that saves under other names are often rewritten by a callback, too.
    return changed if missing and not (is_peft or isinstance(model, module.PreTrainedModel)) else missing


def frozen_heads(module: ModuleType, model: Any) -> set[str]:
    """The small frozen layers outside a PEFT model's blocks, which its checkpoint leaves out.

    `from_pretrained` makes up a pooler that the file lacks, and so another one at each start.
    """
    found = weights.named({weights.MODEL: model}) if module._is_peft_model(model) else {}
    return {
        path
        for path, each in found.items()
        if not (each.requires_grad or re.search(r"\.\d+\.", path)) and each.numel() <= _LARGEST_HEAD
    }


@contextlib.contextmanager
def allowing_tied_weights(module: ModuleType) -> Iterator[None]:
    """safetensors refuses a tensor under two names, which a script that never saves has not found out."""
    with contextlib.ExitStack() as stack:
        if library := getattr(getattr(module, "safetensors", None), "torch", None):
            stack.enter_context(replaced(library, "save_file", _untied(library.save_file)))
        yield


def _untied(save_file: Callable[..., None]) -> Callable[..., None]:
    def save(tensors: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        kept, views, storages = {}, set(), set()
        for name, tensor in tensors.items():
            view, storage = (
                (tensor.data_ptr(), tensor.shape, tensor.stride()),
                tensor.untyped_storage().data_ptr(),
            )
            if view not in views or not tensor.numel():
                kept[name] = (tensor.clone() if storage in storages else tensor).contiguous()
            views.add(view)
            storages.add(storage)
        save_file(kept, *args, **kwargs)

    return save


def _in_adapter(aliases: dict[str, list[str]], adapter: str, checkpoint: Path) -> set[str]:
    """PEFT leaves the adapter's own name out of the names that it stores."""
    stored = _names(checkpoint if adapter == "default" else checkpoint / adapter, "adapter_model.safetensors")
    part = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
    return {
        path
        for path, names in aliases.items()
        if any(part.search(name) and part.sub("", name) in stored for name in names)
    }


def _names(folder: Path, pattern: str) -> set[str]:
    names: set[str] = set()
    for path in folder.glob(pattern):
        with open(path, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            names.update(json.loads(file.read(length)))
    return names
