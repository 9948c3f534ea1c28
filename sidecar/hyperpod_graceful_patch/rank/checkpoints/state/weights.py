"""The parameters and buffers of a loop's modules: which have changed, and storing those."""

from collections.abc import Collection, Iterator
from typing import Any

from . import tensors
from .tensors import torch

MODEL = "model"  # the path of the module that is trained

Probes = dict[str, tuple[int, float]]


def named(modules: dict[str, Any]) -> dict[str, Any]:
    """Each tensor once, under the first path that leads to it."""
    found: dict[int, tuple[str, Any]] = {}
    for name, tensor in _all(modules):
        if tensors.is_readable(tensor):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def aliases(model: Any) -> dict[str, list[str]]:
    """For each of the model's tensors by its path, its names in the model. Tied weights have several."""
    found: dict[int, list[str]] = {}
    for name, tensor in _all({MODEL: model}):
        found.setdefault(id(tensor), []).append(name)
    return {names[0]: [name.removeprefix(f"{MODEL}.") for name in names] for names in found.values()}


def probes(found: dict[str, Any]) -> Probes:
    values = tensors.numbers(map(tensors.probe, found.values()))
    sizes = (tensors.local(tensor).numel() for tensor in found.values())
    return dict(zip(found, zip(sizes, values, strict=True), strict=True))


def changed(now: Probes, before: Probes) -> set[str]:
    # Through repr, so that a NaN equals itself.
    return {name for name, probe in now.items() if repr(probe) != repr(before.get(name))}


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, torch().nn.Parameter)


def stored(found: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: tensors.local(found[name]) for name in names}


def restore(values: dict[str, Any], modules: dict[str, Any], may_resize: bool) -> list[str]:
    """Returns the names of the tensors that have no place in these modules."""
    present, missed = named(modules), []
    for name, value in values.items():
        target = tensors.local(present[name]) if name in present else None
        if target is not None and target.shape == value.shape:
            target.data.copy_(value)
        elif target is not None and may_resize and not is_parameter(present[name]):
            present[name].data = value.to(target.device, copy=True)
        elif not (may_resize and _fill_empty_buffer(name, value, modules)):
            missed.append(name)
    return missed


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


def _all(modules: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for path, module in modules.items():
        yield from module.named_parameters(path, remove_duplicate=False)
        yield from module.named_buffers(path, remove_duplicate=False)
