"""The names in torch that only the survivors' save leans on, and that are not documented.

FSDP's functions set some on its objects, so those cannot be looked up ahead: _inter_node_pg,
_fsdp_param_group, _fsdp_param_groups, _full_param_padded, _full_prec_full_param_padded and
_saved_grad_shard.
"""

from ..frameworks.internals import Internals

TORCH = Internals(
    "torch",
    {
        "torch._utils": "_flatten_dense_tensors",
        "torch.nn.parallel:DistributedDataParallel": "self._join_config",
        "torch.distributed.distributed_c10d": "_world _get_default_group _update_default_pg",
        "torch.distributed:ProcessGroup": "_get_backend _register_backend _device_types",
        "torch._C._distributed_c10d:Backend": "_get_sequence_number_for_group",
    },
)

FSDP = Internals(
    "torch",
    {
        "torch.distributed.fsdp._flat_param:FlatParamHandle": """_use_sharded_flat_param self._training_state
            self._prefetched"""
    },
)
