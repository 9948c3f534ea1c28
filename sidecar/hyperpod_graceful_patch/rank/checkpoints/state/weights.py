"""The parameters and buffers of a loop's modules, as far as this rank holds them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from . import tensors
from .tensors import torch

MODEL = "model"  # the path of the module that is trained


class Weight(NamedTuple):
    owner: Any  # the parameter or the buffer
    values: Any  # this rank's shard of it, or all of it
    is_shard: bool
    start: int | None = None  # where a shard of FSDP 1 begins in the flattened parameter

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.owner, torch().nn.Parameter)


def named(modules: dict[str, Any]) -> dict[str, Weight]:
    """Each tensor once, under the first path that leads to it."""
    found: dict[object, tuple[str, Weight]] = {}
    for root, outermost in modules.items():
        for path, module in outermost.named_modules(prefix=root):
            for key, name, weight in _of_module(module):
                found.setdefault(key, (f"{path}.{name}", weight))
    return dict(found.values())


def aliases(model: Any) -> dict[str, list[str]]:
    """For each of the model's tensors by its path, its names in the model. Tied weights have several."""
    found: dict[int, list[str]] = {}
    for listing in (model.named_parameters, model.named_buffers):
        for name, tensor in listing(remove_duplicate=False):
            found.setdefault(id(tensor), []).append(name)
    return {f"{MODEL}.{names[0]}": names for names in found.values()}


def addresses(state_dict: dict[str, Any], model: Any) -> set[int]:
    """Of the model's parameters that are in it as they are, and not as an average or in another type."""
    found = set()
    for name, each in model.named_parameters(remove_duplicate=False):
        saved: Any = state_dict.get(name)
        if (
            type(saved) is torch().Tensor
            and tensors.is_readable(each)
            and each.data_ptr() == saved.data_ptr()
        ):
            found.add(each.data_ptr())
    return found


def restore(values: dict[str, Any], modules: dict[str, Any]) -> list[str]:
    """Copies them in place. Returns the names of those that have no place in these modules."""
    present, missed = named(modules), []
    for name, value in values.items():
        weight = present.get(name)
        if weight and weight.values.shape == value.shape:
            weight.values.data.copy_(value)
        elif weight and not weight.is_parameter:
            weight.owner.data = value.to(weight.values.device, copy=True)
        elif not _fill_empty_buffer(name, value, modules):
            missed.append(name)
    return missed


def _of_module(module: Any) -> Iterator[tuple[object, str, Weight]]:
    if hasattr(module, "_get_fsdp_state"):
        module.reshard()  # FSDP 2 leaves a root module whole after a forward with no backward.
    if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
        # FSDP 1 joins its parameters into one, with padding between them.
        shard = getattr(flat, "_local_shard", flat).detach()
        for index, (name, part) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
            values = shard.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0)
            owner = flat._params[index] if flat._params else flat
            yield (id(flat), index), name, Weight(owner, values, True, part.intra_param_start_idx or 0)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        is_joined = hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_shard_param_infos")
        if tensor is not None and not is_joined and tensors.is_readable(tensor):
            is_shard = hasattr(tensor, "ds_tensor") or hasattr(tensor, "_local_tensor")
            yield id(tensor), name, Weight(tensor, tensors.local(tensor), is_shard)


def _fill_empty_buffer(name: str, value: Any, modules: dict[str, Any]) -> bool:
    """A buffer may be registered as None, and get its value in the first step."""
    path, _, key = name.rpartition(".")
    for root, module in modules.items():
        owner = dict(module.named_modules(prefix=root)).get(path)
        if owner is not None and key in owner._buffers:
            device = next((each.device for each in module.parameters()), "cpu")
            owner._buffers[key] = value.to(device, copy=True)
            return True
    return False
