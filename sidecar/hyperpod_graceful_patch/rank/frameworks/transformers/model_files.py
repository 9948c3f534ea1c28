"""Which of a model's tensors Transformers' own checkpoint gives back, and saving what it would refuse."""

import contextlib
import json
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .... import log
from ...checkpoints.state import weights
from ...wrapping import replaced

_LARGEST_HEAD = 2_000_000
_TRANSFORMERS_OWN = re.compile(
    r"(adapter_|pytorch_)?model[-._]|optimizer\.|scheduler\.|rng_state|training_args"
)


def lacking(module: ModuleType, model: Any, checkpoint: Path, changed: set[str]) -> set[str]:
    """Those of the changed tensors that loading the checkpoint might not restore."""
    if module._is_peft_model(model):
        return changed
    stored, aliases = _names(checkpoint, "model*.safetensors"), weights.aliases(model)
    if any(checkpoint.glob("pytorch_model*.bin")):
        stored = set(model.state_dict())
    missing = {path for path in changed if stored.isdisjoint(aliases.get(path, ()))}
    # A wrapper that saves under other names often has a callback rewrite its files, so none is trusted.
    return changed if missing and not isinstance(model, module.PreTrainedModel) else missing


def frozen_heads(module: ModuleType, model: Any) -> set[str]:
    """The small frozen layers outside a PEFT model's blocks, which its checkpoint leaves out.

    `from_pretrained` makes up a pooler that the file lacks, and so another one at each start.
    """
    found = weights.named({weights.MODEL: model}) if module._is_peft_model(model) else {}
    stacks = (each for each in model.modules() if isinstance(each, module.torch.nn.ModuleList))
    in_blocks = {id(each) for stack in stacks for each in stack.parameters()}
    return {
        path
        for path, each in found.items()
        if id(each.owner) not in in_blocks and each.values.numel() <= _LARGEST_HEAD and not each.is_shard
    }


def added(module: ModuleType, folder: Path) -> dict[str, Any]:
    """The tensors in the files that the script has put beside Transformers' own."""
    found = {}
    for path in folder.rglob("*"):
        if not _TRANSFORMERS_OWN.match(path.name) and not path.parent.name.startswith("global_step"):
            with log.suppress(Exception):  # It may be any kind of file.
                if path.suffix == ".safetensors":
                    found[path.name] = module.safetensors.torch.load_file(path)
                else:
                    found[path.name] = module.torch.load(path, "cpu", weights_only=True)
    return found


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
            view = tensor.data_ptr(), tensor.shape, tensor.stride()
            storage = tensor.untyped_storage().data_ptr()
            if view not in views or not tensor.numel():
                kept[name] = (tensor.clone() if storage in storages else tensor).contiguous()
            views.add(view)
            storages.add(storage)
        save_file(kept, *args, **kwargs)

    return save


def _names(folder: Path, pattern: str) -> set[str]:
    names: set[str] = set()
    for path in folder.glob(pattern):
        with open(path, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            names.update(json.loads(file.read(length)))
    return names
