"""How the model is spread over the ranks, the proof that a reduction completed, and a new process group."""

import datetime
import sys
from dataclasses import dataclass
from typing import Any

from ... import waiting
from ..checkpoints.state.tensors import torch
from ..errors import Unsupported
from . import internals

_ABORT_SECONDS = 5.0
_TOKENS = 101


class AbortedCollective(RuntimeError):
    """A collective of c10d has returned although its connection was closed, so its result is garbage."""


@dataclass(frozen=True)
class Layout:
    groups: tuple[Any, ...]  # The gradients are reduced over these, in this order.
    shards: Any = None  # the group whose ranks hold one copy of the model between them

    @property
    def shard(self) -> int:
        return int(self.shards.rank()) if self.shards else 0


def layout(model: Any, optimizers: list[Any], world: int) -> Layout:
    """Raises Unsupported unless every part of the state is on more than one rank."""
    internals.TORCH.verify()
    if any(hasattr(each, "consolidate_state_dict") for each in optimizers):
        raise Unsupported("each rank holds its own part of the optimizer")
    found = _of_fsdp1(model) or _of_mesh(model) or _of_ddp(model)
    if found is None:
        raise Unsupported("the model is under neither DDP nor hybrid sharding")
    if found.groups[-1].size() < 2 or world != found.groups[-1].size() * (
        found.shards.size() if found.shards else 1
    ):
        raise Unsupported("the other ranks hold no whole copy of the model")
    return found


def _of_ddp(model: Any) -> Layout | None:
    wrappers = [
        each for each in model.modules() if isinstance(each, torch().nn.parallel.DistributedDataParallel)
    ]
    if not wrappers:
        return None
    if any(each.parameters_to_ignore or each._join_config.enable for each in wrappers):
        raise Unsupported("DDP leaves out some parameters or steps, so the ranks may differ")
    if len({each.process_group for each in wrappers}) > 1:
        raise Unsupported("its parts are under DDP in different process groups")
    return Layout((wrappers[0].process_group,))


def _of_fsdp1(model: Any) -> Layout | None:
    wrappers = _fsdp1_modules(model)
    if not wrappers:
        return None
    if not all("HYBRID" in each.sharding_strategy.name for each in wrappers):
        raise Unsupported("FSDP keeps each shard on one rank only")
    internals.FSDP.verify()
    return Layout((wrappers[0].process_group, wrappers[0]._inter_node_pg), wrappers[0].process_group)


def _of_mesh(model: Any) -> Layout | None:
    found = {
        (each.device_mesh, each.placements) for each in model.parameters() if hasattr(each, "placements")
    }
    if not found:
        return None
    mesh = next(iter(found))[0]
    if mesh.ndim != 2 or not all(each == mesh and placed[0].is_replicate() for each, placed in found):
        raise Unsupported("FSDP keeps each shard on one rank only")
    return Layout((mesh.get_group(1), mesh.get_group(0)), mesh.get_group(1))


class Confirmation:
    """An aborted collective can return garbage with no error, but a later one cannot give the right sum."""

    def __init__(self, found: Layout, world: int, device: Any) -> None:
        self._groups, self._world = found.groups, world
        self._token = torch().zeros(1, dtype=torch().int32, device=device)
        default = torch().distributed.group.WORLD
        self._others = () if default in found.groups else (default,)
        self._counters = [
            each._get_backend(device)._get_sequence_number_for_group
            for each in (*found.groups, *self._others)
        ]
        self._counts: list[int] = []
        self._number = 0

    def confirm(self) -> None:
        """Returns once the device has reduced the gradients."""
        self._sum_over(self._groups)
        self._counts = self.count()

    def count(self) -> list[int]:
        """The collectives that this rank has begun so far."""
        return [each() for each in self._counters]

    def confirm_any_since(self) -> None:
        """For the collectives of an optimizer, a hook or an evaluation. Most updates are followed by none."""
        if self._counts != self.count():
            if self._others:
                self._sum_over(self._others)
            self.confirm()

    def _sum_over(self, groups: tuple[Any, ...]) -> None:
        self._number = value = self._number % _TOKENS + 1
        self._token.fill_(value)
        for group in groups:
            group.allreduce([self._token]).wait()
        if self._token.item() != value * self._world:
            raise AbortedCollective(AbortedCollective.__doc__)


def device_of(model: Any, found: Layout) -> Any:
    """That of the gradients' reduction. FSDP may keep the parameters themselves on the CPU."""
    device, accelerator = next(model.parameters()).device, torch()._C._get_accelerator()
    module = getattr(torch(), accelerator.type, None)
    is_in_use = accelerator.type != "cpu" and getattr(module, "is_initialized", bool)()
    if device.type == "cpu" and found.shards and module and is_in_use:
        return torch().device(accelerator.type, module.current_device())
    return device


def abort_collectives() -> None:
    """A kernel that waits for a lost peer would keep the device from copying the weights."""
    groups = list(torch().distributed.distributed_c10d._world.pg_map)
    waiting.within(_ABORT_SECONDS, *(each.abort for each in groups if hasattr(each, "abort")))


def regroup(found: Layout, meeting: tuple[str, int] | None, size: int, seconds: float) -> None:
    """Makes the ranks that save the whole world, each with its shard's number as its rank."""
    distributed, timeout = torch().distributed, datetime.timedelta(seconds=seconds)
    store = distributed.TCPStore(*meeting, timeout=timeout) if meeting else distributed.HashStore()
    c10d = distributed.distributed_c10d
    c10d._update_default_pg(None)  # The old groups are left as they are, since destroying one can hang.
    c10d.init_process_group("gloo", store=store, rank=found.shard, world_size=size, timeout=timeout)
    if old := found.shards:  # FSDP refers to this group in many places, so it gets the new connections.
        backend = c10d._get_default_group()._get_backend(torch().device("cpu"))
        for device in {torch().device("cpu"), *old._device_types}:
            old._register_backend(device, type(old).BackendType.CUSTOM, backend)
        c10d._world.pg_group_ranks[old] = {rank: rank for rank in range(size)}


def settle(model: Any) -> None:
    """Leaves FSDP as between two steps, and forgets what it had gathered in the broken one."""
    for wrapper in _fsdp1_modules(model):
        wrapper.training_state = type(wrapper.training_state).IDLE
        if handle := wrapper._handle:
            handle._training_state, handle._prefetched = type(handle._training_state).IDLE, False
            flat = handle.flat_param
            for each in (flat, *(flat._params or ())):  # An accumulation leaves whole gradients on those.
                each.grad = None
            for name in ("_full_param_padded", "_full_prec_full_param_padded"):
                if (gathered := getattr(flat, name, None)) is not None:
                    setattr(flat, name, empty := torch().empty_like(gathered))
                    empty.untyped_storage().resize_(0)
            vars(flat).pop("_saved_grad_shard", None)
            handle._use_sharded_flat_param()
    for state in (each._get_fsdp_state() for each in model.modules() if hasattr(each, "_get_fsdp_state")):
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for each in filter(None, [state, *groups]):
            each._training_state = type(each._training_state).IDLE


def _fsdp1_modules(model: Any) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [each for each in model.modules() if fsdp and isinstance(each, fsdp.FullyShardedDataParallel)]
