"""Usage: with_lightning.py OUTPUT_DIR. It waits while `hold STEP` exists.

All rows are the same, because this release did not restore Lightning's place in the data.
"""

import os
import sys
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, x):
        if self.global_rank == 0:
            os.write(1, f"step {self.global_step + 1}\n".encode())
        while os.path.exists(f"hold {self.global_step + 1}"):
            time.sleep(0.01)
        return (self.layer(x) - x.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


torch.manual_seed(0)
model, ranks = Model(), int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=ranks,
    num_nodes=int(os.environ["WORLD_SIZE"]) // ranks,
    default_root_dir=sys.argv[1],
    max_steps=8,
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=2)],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4).repeat(64, 1), batch_size=2))
if trainer.is_global_zero:
    os.write(1, f"weights {model.layer.weight[0].tolist()}\n".encode())
