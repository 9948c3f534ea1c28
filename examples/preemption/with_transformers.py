"""A plain Trainer script, which knows nothing of preemption. Usage: with_transformers.py OUTPUT_DIR STEPS"""

import sys
from typing import Any

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)


class Progress(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.is_world_process_zero:
            print(f"step {state.global_step}\n", end="", flush=True)  # In one write, so no line joins it.


torch.manual_seed(0)
on_cpu = not torch.cuda.is_available()
trainer = Trainer(
    model=GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)),
    train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (256, 8))],
    callbacks=[Progress()],
    args=TrainingArguments(
        output_dir=sys.argv[1],
        max_steps=int(sys.argv[2]),
        save_strategy="no",
        logging_strategy="no",
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu else "nccl",
        disable_tqdm=True,
        report_to="none",
    ),
)
trainer.train()
trainer.save_model()
