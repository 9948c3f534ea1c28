"""A Lightning script with dropout, shuffling and no seed. Usage: rehearsed.py FAULT

Each fault depends on what no checkpoint can hold, such as how many batches this process has seen.
"""

import itertools
import os
import sys
import time

import lightning
import torch

fault = sys.argv[1]
batches = itertools.count(1)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        shift = time.time() % 1 if fault == "samples" else 0
        return torch.arange(index, index + 4.0).sin() + shift


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        seen = next(batches)
        if fault == "learningRates" and seen == 8:
            self.optimizers().param_groups[0]["lr"] /= 2
        if fault == "steps" and seen == 8:
            self.trainer.should_stop = True
        loss = torch.nn.functional.mse_loss(self.layers(batch), batch.sum(1, keepdim=True))
        return loss * (1 + seen / 10) if fault == "optimizer" else loss

    def on_train_batch_end(self, *_):
        self.print(f"step {self.global_step}\n", end="", flush=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Average(lightning.Callback):
    """It saves its average and never loads it, and no step depends on that."""

    def __init__(self):
        average = torch.zeros(1)
        self.average = lambda: average

    def on_train_batch_end(self, trainer, model, *_):
        self.average().lerp_(model.layers[2].bias.detach(), 0.1)

    def state_dict(self):
        return {"average": self.average()}


ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
world = int(os.environ.get("WORLD_SIZE", 1))
trainer = lightning.Trainer(
    strategy="ddp" if world > 1 else "auto",
    devices=ranks,
    num_nodes=world // ranks,
    max_epochs=10**6,
    max_steps=1 if fault == "ends at once" and os.path.exists("hyperpod-graceful") else -1,
    callbacks=[Average()] * (fault == "state"),
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(Rows(), batch_size=4, shuffle=True))
print("published", flush=True)
