"""Transformers' Trainer with its just-in-time checkpoint. Usage: with_transformers.py CHECKPOINT_DIR STEPS"""

import signal
import sys
from pathlib import Path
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

folder, steps = Path(sys.argv[1]), int(sys.argv[2])


class Progress(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.is_world_process_zero:
            print(f"step {state.global_step}", flush=True)


def latest_whole_checkpoint() -> str | None:
    whole = [
        path for path in folder.glob("checkpoint-*") if not (path / "checkpoint-is-incomplete.txt").exists()
    ]
    return str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None


trainer = Trainer(
    model=GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)),
    train_dataset=[{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (256, 8))],
    callbacks=[Progress()],
    args=TrainingArguments(
        output_dir=str(folder),
        enable_jit_checkpoint=True,  # saves three seconds after SIGTERM, and stops
        max_steps=steps,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    ),
)
trainer.train(resume_from_checkpoint=latest_whole_checkpoint())
# Exit 0 means "finished" to the training operator, so unfinished work says otherwise.
sys.exit(0 if trainer.state.global_step >= steps else 128 + signal.SIGTERM)
