"""A Lightning script that knows nothing of us. Usage: with_lightning.py [JSON of the Trainer's arguments]"""

import importlib
import json
import os
import sys
import time

import torch
from events import event, show_weights

options = json.loads(sys.argv[1]) if sys.argv[1:] else {}
lightning = importlib.import_module(options.pop("package", "lightning.pytorch"))
periodic, pace = options.pop("periodic", None), options.pop("pace", 0)
sharded, rate, seed = options.pop("sharded", False), options.pop("rate", 0.001), options.pop("seed", 7)
validation_rows = options.pop("validation_rows", None)
if sharded:
    options["strategy"] = lightning.strategies.ModelParallelStrategy(int(os.environ["WORLD_SIZE"]), 1)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
        self.seen = 0

    def loss(self, batch):
        time.sleep(pace)
        return torch.nn.functional.mse_loss(self.layers(batch), batch.sum(1, keepdim=True))

    def training_step(self, batch, index):
        event(f"batch {self.current_epoch}.{index}", show=True)
        return self.loss(batch)

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        event(f"step {self.global_step + 1}", show=True)

    def on_validation_start(self):
        self.seen = 0

    def validation_step(self, batch, index):
        self.seen += 1
        event(f"evaluating {self.global_step} batch {self.seen}")
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_validation_epoch_end(self):
        event(f"evaluated {self.global_step} on {self.seen} batches", show=True)

    def on_save_checkpoint(self, checkpoint):
        event(f"saving {self.global_step}", show=True)

    def configure_model(self):
        if sharded:
            torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), rate)


lightning.seed_everything(os.getpid() if seed == "drawn" else seed)
ranks, world = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
callbacks = [lightning.callbacks.EarlyStopping("val_loss", patience=1000)]
if periodic is not None:
    callbacks.append(lightning.callbacks.ModelCheckpoint(**periodic))
settings = {
    "accelerator": "cpu",
    "strategy": "ddp",
    "devices": ranks,
    "num_nodes": world // ranks,
    "max_epochs": 3,
    "accumulate_grad_batches": 2,
    "num_sanity_val_steps": 0,
    "callbacks": callbacks,
    "default_root_dir": "out",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": periodic is not None,
    **options,
}
model, loader = Model(), torch.utils.data.DataLoader
try:
    data = loader(torch.randn(6 * world, 8)), loader(torch.randn(validation_rows or 3 * world, 8))
    lightning.Trainer(**settings).fit(model, *data)
    event("after train", show=True)
    show_weights(model)
finally:
    event("finally ran", show=True)
