"""Tensors, through the torch that the script has imported."""

import ctypes
import hashlib
import sys
from collections.abc import Iterable
from typing import Any

_PROBED = 256


def torch() -> Any:
    return sys.modules["torch"]


def local(tensor: Any) -> Any:
    """This rank's own part of a tensor that ZeRO-3 or a device mesh may have sharded."""
    part = getattr(tensor, "ds_tensor", None)
    if part is None:
        part = getattr(tensor, "_local_tensor", tensor)
    return part.detach()


def is_readable(tensor: Any) -> bool:
    """Lazy, offloaded, sparse and some quantized tensors have no plain values."""
    kinds = torch().Tensor, torch().nn.Parameter
    if torch().nn.parameter.is_lazy(tensor) or type(part := local(tensor)) not in kinds:
        return False
    if part.is_meta or part.is_quantized or part.layout != torch().strided:
        return False
    return bool(part.untyped_storage().size() or not part.numel())


def probe(tensor: Any) -> Any:
    """A number that changes when most of the tensor does. It reads only a few hundred values.

    torch's own version counter would miss a change through `.data`, which is how averages are updated.
    """
    values = local(tensor)
    values = values.reshape(-1) if values.is_contiguous() else values[(0,) * (values.dim() - 1)]
    sample = values[:: values.numel() // _PROBED | 1]
    return (sample.abs() if sample.is_complex() else sample).float().square().sum()


def numbers(scalars: Iterable[Any]) -> list[float]:
    """Reads them with one wait for each device, where `item()` would wait once for each."""
    scalars = list(scalars)
    by_device: dict[Any, list[Any]] = {}
    for each in scalars:
        by_device.setdefault(each.device, []).append(each)
    values = {device: iter(torch().stack(group).tolist()) for device, group in by_device.items()}
    return [next(values[each.device]) for each in scalars]


def digest(value: Any) -> str:
    """Of a batch, whatever holds its tensors."""
    found = hashlib.sha256()

    def add(item: Any) -> None:
        if isinstance(item, torch().Tensor):
            raw = item.detach().cpu().contiguous().clone().untyped_storage()
            found.update(ctypes.string_at(raw.data_ptr(), raw.nbytes()))
        elif hasattr(item, "keys"):
            for key in sorted(item.keys(), key=str):
                add(item[key])
        elif isinstance(item, list | tuple):
            for each in item:
                add(each)
        elif hasattr(item, "tolist"):
            found.update(repr(item.tolist()).encode())
        elif isinstance(item, str | bytes | int | float):
            found.update(repr(item).encode())

    add(value)
    return found.hexdigest()[:16]
