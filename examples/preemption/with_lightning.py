"""Lightning that checkpoints on preemption, and resumes. Usage: with_lightning.py CHECKPOINT_DIR STEPS"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import lightning
import torch

checkpoint, steps = Path(sys.argv[1], "last.ckpt"), int(sys.argv[2])


class SaveWhenPreempted(lightning.Callback):
    def on_train_start(self, *_: Any) -> None:
        # In place of Lightning's handler, which starts a collective wherever the signal happens to land.
        self.preempted = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self.preempted.set())

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.print(f"step {trainer.global_step}", flush=True)
        if trainer.strategy.reduce_boolean_decision(self.preempted.is_set(), all=False):
            trainer.save_checkpoint(checkpoint)
            trainer.print(f"saved at {trainer.global_step}", flush=True)
            trainer.should_stop = True


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


ranks = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy="ddp",
    devices=ranks,
    num_nodes=int(os.environ["WORLD_SIZE"]) // ranks,
    max_steps=steps,
    callbacks=[SaveWhenPreempted()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
data = torch.utils.data.DataLoader(torch.randn(4096, 8), batch_size=16)
trainer.fit(Model(), data, ckpt_path=checkpoint if checkpoint.exists() else None)
# Exit 0 means "finished" to the training operator, so unfinished work says otherwise.
sys.exit(0 if trainer.global_step >= steps else 128 + signal.SIGTERM)
