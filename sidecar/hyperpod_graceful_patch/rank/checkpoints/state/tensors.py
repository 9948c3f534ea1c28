"""Tensors, through the torch that the script has imported."""

import ctypes
import hashlib
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

_PIECE = 2**24  # values that are mixed at once on a device


def torch() -> Any:
    return sys.modules["torch"]


def local(tensor: Any) -> Any:
    """This rank's own values of a tensor that ZeRO-3 or a device mesh may have sharded."""
    part = getattr(tensor, "ds_tensor", None)
    if part is None:
        return getattr(tensor, "_local_tensor", tensor).detach()
    # ZeRO-3 pads the last partitions with whatever was in memory.
    before = torch().distributed.get_rank(tensor.ds_process_group) * part.numel()
    return part.detach()[: max(0, tensor.ds_numel - before)]


def is_readable(tensor: Any) -> bool:
    """Lazy, offloaded, sparse and some quantized tensors have no plain values."""
    kinds = torch().Tensor, torch().nn.Parameter
    if torch().nn.parameter.is_lazy(tensor) or type(part := local(tensor)) not in kinds:
        return False
    if part.is_meta or part.is_quantized or part.layout != torch().strided:
        return False
    return bool(part.untyped_storage().size() or not part.numel())


def checksum(values: Any) -> int:
    """Of every byte. torch's own version counter would miss a change that is made through `.data`."""
    values = values.detach().contiguous()
    return zlib.crc32(_bytes(values)) if values.is_cpu else checksum_on_device(values)


def checksum_on_device(values: Any) -> int:
    """Each word is multiplied by a number that depends on its place, so that no two changes cancel."""
    words = values.reshape(-1).view(torch().uint8 if values.element_size() == 1 else torch().int16)
    places = torch().arange(1, min(_PIECE, len(words)) + 1, device=words.device) * 0x2545F4914F6CDD1D
    factors = (places ^ (places >> 29)) | 1
    return hash(tuple(numbers((piece * factors[: len(piece)]).sum() for piece in words.split(_PIECE))))


def numbers(scalars: Iterable[Any]) -> list[float]:
    """Reads them with one wait for each device, where `item()` would wait once for each."""
    scalars = list(scalars)
    by_device: dict[Any, list[Any]] = {}
    for each in scalars:
        by_device.setdefault(each.device, []).append(each)
    values = {device: iter(torch().stack(group).tolist()) for device, group in by_device.items()}
    return [next(values[each.device]) for each in scalars]


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What nested lists and mappings hold, each with its path."""
    if callable(getattr(value, "keys", None)) and hasattr(value, "__getitem__"):
        for key in sorted(value.keys(), key=str):
            yield from leaves(value[key], f"{path}.{key}")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from leaves(each, f"{path}.{index}")
    else:
        yield path.lstrip("."), value


def digest(batch: Any) -> str:
    """Of its tensors and arrays. Text counts only where there is nothing else: it may be a random id."""
    items = [item for _, item in leaves(batch)]
    arrays = [item for item in items if hasattr(item, "tolist")]
    found = hashlib.sha256()
    for item in arrays or [item for item in items if isinstance(item, str | bytes | int | float)]:
        if not isinstance(item, torch().Tensor):
            found.update(repr(item.tolist() if arrays else item).encode())
        elif is_readable(item):
            values = local(item).cpu().contiguous()
            found.update(_bytes(values))
    return found.hexdigest()[:16]


def _bytes(values: Any) -> Any:
    return (ctypes.c_char * (values.numel() * values.element_size())).from_address(values.data_ptr())
