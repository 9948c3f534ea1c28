"""The names in DeepSpeed that we lean on. They are verified only for a loop that uses it."""

from .internals import Internals

DEEPSPEED = Internals(
    "deepspeed",
    {
        "deepspeed:DeepSpeedEngine": """_copy_recovery_script is_gradient_accumulation_boundary
            gradient_accumulation_steps self.micro_steps self.global_steps self.global_rank""",
        "deepspeed:zero.Init": "self.ds_tensor self.ds_numel self.ds_process_group",
    },
)
