"""Scripts that each show one way in which a resume can go wrong. Usage: lightning_cases.py NAME [JSON]

None knows of us. Each prints, after "saw", all that must be the same in a resumed run.
"""

import copy
import json
import os
import random
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from events import event, show_weights
from lightning.pytorch import callbacks, loggers, plugins
from torch.utils.data import DataLoader

OPTIONS = json.loads(sys.argv[2]) if sys.argv[2:] else {}
WORLD = int(os.environ["WORLD_SIZE"])


def rows(count, sign=1.0):
    inputs = torch.randn(count * WORLD, 4, generator=torch.Generator().manual_seed(0))
    return [(number, each, sign * each.sum(0, keepdim=True)) for number, each in enumerate(inputs)]


def loader(**more):
    return DataLoader(rows(12), 2, shuffle=True, **more)


class Net(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.lr, self.backbone = lr, torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2))
        self.head = torch.nn.Linear(4, 1)

    def loss(self, batch):
        return (self.head(self.backbone(batch[1])) - batch[2]).square().mean()

    @property
    def is_searching(self):
        return any(type(each).__name__ == "_LRCallback" for each in self.trainer.callbacks)

    def training_step(self, batch, index):
        if not self.is_searching:
            rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
            event(f"saw {self.current_epoch}.{index}: rows {batch[0].tolist()} at {rates}", show=True)
            event(f"batch {self.current_epoch}.{index}")
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=2)
        return loss

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            event(f"validating {self.global_step}.{index}")
        self.log("val_loss", self.loss(batch), batch_size=2, sync_dist=True)

    def on_train_epoch_end(self):
        metrics = {name: float(value) for name, value in sorted(self.trainer.callback_metrics.items())}
        event(f"saw an epoch end with {metrics}", show=not self.is_searching)

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.lr)


def fit(model, data=None, **more):
    settings = {"accelerator": "cpu", "devices": WORLD, "default_root_dir": "out", "max_epochs": 3}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings |= {
        "enable_checkpointing": any(
            isinstance(each, callbacks.Checkpoint) for each in more.get("callbacks", ())
        )
    }
    trainer = lightning.Trainer(**{**settings, **more, **OPTIONS})
    validation = DataLoader(rows(6, -1.0), 2, **_workers_of(data))
    training = {} if data is False else {"train_dataloaders": loader() if data is None else data}
    trainer.fit(model, val_dataloaders=validation, ckpt_path=os.environ.get("RESUME"), **training)
    event(f"saw {trainer.global_step} steps", show=True)
    show_weights(model)
    return trainer


def _workers_of(data):
    return (
        {"num_workers": 1, "persistent_workers": True} if getattr(data, "persistent_workers", False) else {}
    )


def plain():
    fit(Net())


def periodic():
    fit(Net(), callbacks=[callbacks.ModelCheckpoint(every_n_train_steps=3, save_last=True)])


def own_generator():
    fit(Net(), loader(generator=torch.Generator().manual_seed(5)))


def persistent_workers():
    fit(Net(), loader(num_workers=1, persistent_workers=True))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        number, inputs, target = rows(12)[index]
        return number, inputs + torch.randn(4), target


def augmentation():
    fit(Net(), DataLoader(Noisy(), 2, shuffle=True))


def augmentation_in_workers():
    fit(Net(), DataLoader(Noisy(), 2, num_workers=1), max_epochs=1)


def stream():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(random.sample(rows(12), 12))

    fit(Net(), DataLoader(Stream(), 2))


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    fit(Net(), StatefulDataLoader(rows(12), 2, shuffle=True))


def own_stateful_loader():
    class Resumable:
        position = 0

        def __len__(self):
            return 6

        def __iter__(self):
            batches = list(loader())
            while self.position < 6:
                self.position += 1
                yield batches[self.position - 1]

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    class Rewinding(Net):
        def on_train_epoch_end(self):
            data.position = 0

    data = Resumable()
    fit(Rewinding(), data)


def two_loaders():
    class Mixing(Net):
        def training_step(self, batch, index):
            return super().training_step([torch.cat(pair) for pair in zip(*batch, strict=True)], index)

    fit(Mixing(), [loader(), DataLoader(rows(8), 2, shuffle=True)])


def reloading():
    class Curriculum(Net):
        def train_dataloader(self):
            return DataLoader(random.sample(rows(20), 8 + 2 * self.current_epoch), 2, shuffle=True)

    fit(Curriculum(), False, reload_dataloaders_every_n_epochs=OPTIONS.pop("every", 1), max_epochs=4)


def epoch_start():
    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.is_warm_up = False

        def on_train_epoch_start(self):
            self.losses, self.report = [], lambda text: event(text, show=True)
            self.head.bias.data.mul_(0.5)
            self.is_warm_up = True
            self.backbone.train(self.current_epoch != 1)

        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            self.losses.append(loss.item())
            scale, self.is_warm_up = 0.1 if self.is_warm_up else 1.0, False
            return scale * loss

        def on_train_epoch_end(self):
            self.report(f"saw {self.losses}")

    fit(Keeping())


def plateau():
    class Halving(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    fit(Halving(), callbacks=[callbacks.ModelCheckpoint()], max_epochs=4)


def rate_finder():
    fit(Net(), callbacks=[callbacks.LearningRateFinder(1e-4, 0.1, num_training_steps=25)], max_epochs=5)


def best_model():
    keep = callbacks.ModelCheckpoint(monitor="val_loss")
    stop = callbacks.EarlyStopping("val_loss", patience=3)
    fit(Net(), logger=True, callbacks=[keep, stop], max_epochs=20)
    event(f"saw {os.path.relpath(keep.best_model_path)} of {sorted(os.listdir(keep.dirpath))}", show=True)


def csv_log():
    logger = loggers.CSVLogger("out", version="final", flush_logs_every_n_steps=4)
    fit(
        Net(),
        logger=logger,
        log_every_n_steps=1,
        callbacks=[callbacks.ModelCheckpoint(every_n_train_steps=5)],
    )
    event(f"saw {Path(logger.log_dir, 'metrics.csv').read_text().split()}", show=True)


def metric_objects():
    class Measuring(Net):
        def __init__(self):
            super().__init__()
            self.mean, self.outputs = torchmetrics.MeanMetric(), []

        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            self.mean(loss.detach())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.outputs.append(index)

        def on_validation_epoch_end(self):
            self.log("validated", float(len(self.outputs)))
            self.outputs.clear()

    fit(Measuring())


def averaging():
    fit(Net(), callbacks=[callbacks.WeightAveraging()])


def teacher():
    class Following(Net):
        def on_fit_start(self):
            self.first = [copy.deepcopy(self.head)]
            self.slow = [copy.deepcopy(self.head)]

        def loss(self, batch):
            return (
                super().loss(batch)
                + (self.first[0](batch[1]) + self.slow[0](batch[1]) - self.head(batch[1])).abs().mean()
            )

        def on_train_batch_end(self, *_):
            self.slow[0].weight.data.lerp_(self.head.weight.data, 0.5)
            self.backbone[0].weight.data.clamp_(-0.3, 0.3)

    fit(Following(), callbacks=[callbacks.ModelCheckpoint(every_n_train_steps=4)])


def unfreezing():
    fit(Net(), callbacks=[callbacks.BackboneFinetuning(1)])


def accumulating():
    """Its validations, and so its checkpoints, come in the middle of an accumulation."""
    keep = callbacks.ModelCheckpoint(save_on_train_epoch_end=False)
    fit(Net(), accumulate_grad_batches=2, val_check_interval=3, callbacks=[keep])


def path_hyperparameter():
    class Configured(Net):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()

    fit(Configured(Path("data")))


def in_background():
    fit(Net(), plugins=[plugins.AsyncCheckpointIO()], callbacks=[callbacks.ModelCheckpoint("out", "model")])


def own_plugin():
    class Uploading(plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            event(f"uploading with {storage_options['bucket']}")

    fit(Net(), plugins=[Uploading()], max_epochs=1)


lightning.seed_everything(7)
globals()[sys.argv[1]]()
