"""Has Accelerate and Lightning take on CPU ranks the paths of FSDP and DeepSpeed that they take on GPUs."""

import contextlib
import sys

import torch
from torch.distributed.fsdp import _flat_param, _optim_utils

CPU = torch.device("cpu")


def torch_itself():
    barrier, unflatten = torch.distributed.barrier, _optim_utils._unflatten_orig_param_states
    torch.distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)
    # These would move a shard to the CPU and free it where it was, which is the same place.
    _flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)
    if deepspeed := sys.modules.get("deepspeed"):  # It would compile collectives of its own.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def accelerate():
    from accelerate.state import DistributedType, PartialState

    torch_itself()
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", CPU)


def lightning():
    from lightning.pytorch import strategies
    from lightning.pytorch.trainer.connectors import accelerator_connector

    torch_itself()
    wrap = torch.distributed.fsdp.FullyShardedDataParallel.__init__
    torch.distributed.fsdp.FullyShardedDataParallel.__init__ = lambda *args, **kwargs: wrap(
        *args, **{**kwargs, "device_id": CPU}
    )
    accelerator_connector._AcceleratorConnector._check_strategy_and_fallback = lambda _: None
    strategies.DeepSpeedStrategy.setup_environment = strategies.DDPStrategy.setup_environment
    strategies.deepspeed._validate_device_index_selection = lambda _: None
    if deepspeed := sys.modules.get("deepspeed"):  # A CPU has no index to give it.
        set_up = deepspeed.DeepSpeedEngine._set_distributed_vars
        deepspeed.DeepSpeedEngine._set_distributed_vars = lambda engine, _: set_up(engine, None)
