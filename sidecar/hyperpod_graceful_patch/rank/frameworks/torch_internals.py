"""The names in torch that we lean on, and that are not part of its documented interface.

Those of its C++ classes cannot be looked up ahead. process_group.py has a default for the ones that it reads.
These are used only where they exist: _orig_mod and _create_chunk_sharded_tensor.
"""

from .internals import Internals

TORCH = Internals(
    "torch",
    {
        "torch": "_C._get_accelerator _C._get_privateuse1_backend_name",
        "torch:Tensor": "_base _version _backward_hooks _post_accumulate_grad_hooks",
        "torch.nn:Module": """self._parameters self._buffers self._modules self._forward_hooks
            self._forward_pre_hooks self._backward_hooks self._backward_pre_hooks""",
        "torch.optim:Optimizer": "self._optimizer_step_pre_hooks self._optimizer_step_post_hooks",
        "torch.optim.optimizer": "register_optimizer_step_post_hook",
        "torch.utils.data:_DatasetKind": "create_fetcher",
        "torch.utils.data:DataLoader": "_get_iterator _index_sampler self._iterator",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": """_next_data _shutdown_workers
            self._index_sampler""",
    },
)

# Importing these takes time, so they are verified only for a loop that shards.
FSDP = Internals(
    "torch",
    {
        "torch.distributed.fsdp:FullyShardedDataParallel": "self._handle",
        "torch.distributed.fsdp._common_utils": "FSDP_FLATTENED",
        "torch.distributed.fsdp._flat_param:FlatParameter": "self._fqns self._params",
        "torch.distributed.fsdp._flat_param:FlatParamHandle": """self.flat_param self._local_shard
            self._shard_param_infos""",
        "torch.distributed.fsdp._flat_param:_ShardParamInfo": """offset_in_shard numel_in_shard
            intra_param_start_idx""",
    },
    since={
        (2, 6): {
            "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state reshard",
            "torch.distributed.tensor:DTensor": "_local_tensor",
        }
    },
)
