"""A Lightning script with the features that its one argument names. See tests/support/random_scripts.py."""

import os

import lightning.pytorch as lightning
import torch
from mixed import WORLD, Network, Rows, digest, fact, moment, options, training_data
from torch.optim import lr_scheduler

EVALUATE = options.get("evaluate")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(
            training_data(),
            options.get("batch", 2),
            shuffle=options.get("shuffle", False) and "stream" not in options,
            drop_last=options.get("drop_last", False),
            num_workers=options.get("workers", 0),
        )

    def training_step(self, batch, index):
        name, rate = f"batch {self.current_epoch}.{index}", self.trainer.optimizers[0].param_groups[0]["lr"]
        fact(
            name,
            f"step {self.global_step}, rows {batch['number'].tolist()}, rate {rate}, weights {digest(self)}",
        )
        moment(name)
        loss = self.network(batch["x"])
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            moment(f"evaluating {self.global_step}.{index}")
        self.log("val_loss", self.network(batch["x"]), batch_size=1, sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            done = self.trainer.fit_loop.epoch_loop.batch_progress.current.processed
            fact(f"evaluation {self.current_epoch}.{done}", self.trainer.callback_metrics["val_loss"].item())

    def on_train_epoch_end(self):
        if (loss := self.trainer.callback_metrics.get("train_loss")) is not None:
            fact(f"the loss of epoch {self.current_epoch}", f"{loss:.4g}")
        moment(f"end of epoch {self.current_epoch}")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        if (schedule := options.get("schedule")) == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5)
            return [optimizer], [{"scheduler": plateau, "monitor": "train_loss"}]
        if schedule:
            return [optimizer], [
                {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": schedule}
            ]
        return optimizer


class CountSteps(lightning.Callback):
    def __init__(self):
        self.steps = 0

    def on_train_batch_end(self, trainer, model, *_):
        self.steps += 1
        model.network.scale = 1 + self.steps / 10


class CountEpochs(lightning.Callback):
    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, model):
        self.epochs += 1
        model.network.dropout.p = min(0.5, self.epochs / 10)


class Freeze(lightning.Callback):
    def on_train_epoch_end(self, trainer, model):
        if trainer.current_epoch == 0:
            model.network.body.requires_grad_(False)


def callbacks():
    optional = {"count_steps": CountSteps, "count_epochs": CountEpochs, "freeze": Freeze}
    yield from (make() for name, make in optional.items() if name in options)
    if save := options.get("save"):
        every = {} if save == "epoch" else {"every_n_train_steps": save}
        best = {"monitor": "val_loss"} if "best" in options and EVALUATE and not every else {}
        yield lightning.callbacks.ModelCheckpoint(**every, **best, save_last=options.get("save_last"))
    if "patience" in options and EVALUATE:
        yield lightning.callbacks.EarlyStopping("val_loss", min_delta=10, patience=options["patience"])
    if "average" in options:
        yield lightning.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device="cpu")


lightning.seed_everything(7)
model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=WORLD,
    strategy="auto" if WORLD == 1 else f"ddp_find_unused_parameters_{str('freeze' in options).lower()}",
    default_root_dir="out",
    max_epochs=options.get("epochs", 2),
    max_steps=options.get("max_steps", -1),
    accumulate_grad_batches=options.get("accumulate", 1),
    val_check_interval=EVALUATE if isinstance(EVALUATE, int) else None,
    num_sanity_val_steps=2 if "evaluate_first" in options else 0,
    reload_dataloaders_every_n_epochs=options.get("reload", 0),
    callbacks=list(callbacks()),
    logger=options.get("logger", False),
    enable_checkpointing="save" in options,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, val_dataloaders=torch.utils.data.DataLoader(Rows(8), 2) if EVALUATE else None)
fact("the end", f"step {trainer.global_step}, weights {digest(model)}")
if trainer.checkpoint_callback and trainer.checkpoint_callback.monitor:
    fact("the best", os.path.basename(trainer.checkpoint_callback.best_model_path))
