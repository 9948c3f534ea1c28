"""A plain Lightning script, which knows nothing of preemption. Usage: with_lightning.py OUTPUT_DIR STEPS"""

import os
import sys
from typing import Any

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))

    def on_train_batch_end(self, *_: Any) -> None:
        self.print(f"step {self.global_step}", flush=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
ranks = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy="ddp",
    devices=ranks,
    num_nodes=int(os.environ["WORLD_SIZE"]) // ranks,
    default_root_dir=sys.argv[1],
    max_steps=int(sys.argv[2]),
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4096, 8), batch_size=16))
