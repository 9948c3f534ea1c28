"""Usage: with_lightning.py. It waits while `hold STEP` exists.

Its dropout, its place in the data and what its epochs begin with are in no checkpoint of Lightning's.
"""

import os
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.dropout, self.layer = torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)

    def on_train_epoch_start(self):
        self.losses, self.distance = [], torch.nn.functional.l1_loss
        self.layer.weight.data.mul_(0.9)

    def training_step(self, x):
        if self.global_rank == 0:
            os.write(1, f"step {self.global_step + 1}\n".encode())
        while os.path.exists(f"hold {self.global_step + 1}"):
            time.sleep(0.01)
        loss = self.distance(self.layer(self.dropout(x)), x.sum(1, keepdim=True))
        self.losses.append(loss.item())
        return loss / sum(self.losses)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


torch.manual_seed(0)
model, ranks = Model(), int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=ranks,
    num_nodes=int(os.environ["WORLD_SIZE"]) // ranks,
    default_root_dir="out",
    max_steps=8,
    callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=2)],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(20, 4), batch_size=2, shuffle=True))
if trainer.is_global_zero:
    os.write(1, f"weights {model.layer.weight[0].tolist()}\n".encode())
