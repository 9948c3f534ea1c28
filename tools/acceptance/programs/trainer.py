"""A plain Transformers script, which neither saves nor resumes.

Usage: trainer.py OUTPUT_DIR STEPS [--clean]
"""
# The frameworks are installed in the training image, and not beside mypy.
# mypy: disable-error-code="import-not-found, misc"

import shutil
import sys
import time
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

folder, steps = sys.argv[1], int(sys.argv[2])
# On CPU ranks Transformers 4 loads the optimizer onto "cpu:0", which torch refuses. GPUs need no such line.
torch.serialization.register_package(0, lambda _: None, lambda data, at: data if at == "cpu:0" else None)


class Progress(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        time.sleep(0.25)  # the model is tiny, and a real step takes a while
        print(
            f"trainer: rank {args.process_index} of {args.world_size} ran step {state.global_step}",
            flush=True,
        )


torch.manual_seed(0)
config = GPT2Config(
    vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (256, 8))],
    callbacks=[Progress()],
    args=TrainingArguments(
        output_dir=folder,
        max_steps=steps,
        save_strategy="no",
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
        report_to="none",
    ),
)
trainer.train()
trainer.accelerator.wait_for_everyone()
if "--clean" in sys.argv and trainer.is_world_process_zero():
    shutil.rmtree(folder)
print("trainer: finished", flush=True)
