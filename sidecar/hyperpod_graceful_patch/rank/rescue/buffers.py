"""The small buffers, such as BatchNorm's statistics, which a step's forward changes on each rank."""

import collections
from typing import Any

from ..checkpoints.state import frozen
from ..checkpoints.state.tensors import torch
from ..checkpoints.state.weights import Weight
from . import notes
from .packing import bytes_of, tensor_from


class BufferWatch:
    """Those of one type and device are read in one call."""

    def __init__(self, draft: notes.Draft) -> None:
        self._draft = draft
        self._groups: list[tuple[list[Any], list[str], int]] = []  # the modules' tables, the keys, the bytes

    def follow(self, modules: dict[str, Any], named: dict[str, Weight]) -> None:
        found = collections.defaultdict(list)
        for root, outermost in modules.items():
            for path, module in outermost.named_modules(prefix=root):
                for key, each in module._buffers.items():
                    weight = named.get(f"{path}.{key}")
                    if weight and frozen.is_small_buffer(weight) and not weight.is_shard:
                        entry = module._buffers, key, (f"{path}.{key}", tuple(each.shape)), each.nbytes
                        found[str(each.dtype), each.device].append(entry)
        self._groups = [
            ([x[0] for x in each], [x[1] for x in each], sum(x[3] for x in each)) for each in found.values()
        ]
        layout = [(dtype, [entry[2] for entry in each]) for (dtype, _), each in found.items()]
        self._draft.set(notes.BUFFERS, "layout", layout)
        self.read()

    def read(self) -> bool:
        """Returns False if a buffer has changed its shape."""
        for number, (tables, keys, size) in enumerate(self._groups):
            buffers = [table.get(key) for table, key in zip(tables, keys, strict=True)]
            try:
                values = bytes_of(torch()._utils._flatten_dense_tensors(buffers))
            except (TypeError, RuntimeError):  # One is gone, or has moved.
                return False
            if len(values) != size:
                return False
            self._draft.set(notes.BUFFERS, number, values)
        return True


def in_note(note: notes.Note) -> dict[str, Any]:
    found = {}
    for number, (dtype, members) in enumerate(note[notes.BUFFERS, "layout", None]):
        sizes = [torch().Size(shape).numel() for _, shape in members]
        flat = tensor_from(note[notes.BUFFERS, number, None], dtype, (sum(sizes),))
        for (name, shape), values in zip(members, flat.split(sizes), strict=True):
            found[name] = values.view(shape).clone()
    return found
