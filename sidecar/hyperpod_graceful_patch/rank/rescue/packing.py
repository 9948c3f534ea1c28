"""Turns values into the bytes of a note. Equal values give equal bytes, and a tensor takes microseconds."""

import ctypes
import io
import pickle
from collections.abc import Callable, Hashable
from typing import Any

from ..checkpoints.state.tensors import torch
from .notes import Note


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch().Tensor):
            return NotImplemented
        return tensor_from, (bytes_of(value), str(value.dtype), tuple(value.shape))


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # With a memo, the bytes would depend on which strings are one object.
    pickler.dump(value)
    return file.getvalue()


class GeneratorStates:
    """Packs each only when it has changed, since most are not drawn from in a step."""

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[Any, bytes]] = {}

    def pack(self, name: Hashable, state: Any, packer: Callable[[Any], bytes] = pack) -> bytes:
        seen, last = _comparable(state), self._last.get(name)
        if last is None or last[0] != seen:
            last = self._last[name] = seen, packer(state)
        return last[1]


def _comparable(state: Any) -> Any:
    if type(state) is tuple:  # Python's holds only numbers, and NumPy's has an array in second place.
        return state if type(state[1]) is tuple else (state[0], state[1].tobytes(), state[2:])
    return bytes_of(state) if isinstance(state, torch().Tensor) else pack(state)


def unpack(packed: bytes) -> Any:
    """Only for what a rank of this job has packed."""
    return pickle.loads(packed)


def unpack_all(note: Note, wanted: str) -> dict[str, Any]:
    """The note's parts of that kind, by name."""
    return {str(name): unpack(part) for (kind, name, _), part in note.items() if kind == wanted}


def bytes_of(tensor: Any) -> bytes:
    values = tensor if tensor.is_cpu and tensor.is_contiguous() else tensor.detach().cpu().contiguous()
    return ctypes.string_at(values.data_ptr(), values.nbytes)


def tensor_from(values: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    tensor = torch().empty(shape, dtype=getattr(torch(), dtype.removeprefix("torch.")), device="cpu")
    ctypes.memmove(tensor.data_ptr(), values, len(values))
    return tensor
