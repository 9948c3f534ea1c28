"""A Lightning script that starts its second rank itself. Usage: lightning_starts_ranks.py OUTPUT_DIR"""

import sys

import lightning
import torch
from events import event, show_weights


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        event(f"begin {self.global_step + 1}")
        return torch.nn.functional.mse_loss(self.layers(batch), batch.sum(1, keepdim=True))

    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            print(f"step {self.global_step}", flush=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(7)
model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=8,
    default_root_dir=sys.argv[1],
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(20, 8), batch_size=2, shuffle=True))
if trainer.is_global_zero:
    show_weights(model)
