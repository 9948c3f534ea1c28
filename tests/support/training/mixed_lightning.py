"""A Lightning script with the features that its one argument names. See tests/support/random_scripts.py."""

import glob
import os

import lightning.pytorch as lightning
import mixed
import torch
from mixed import WORLD, Network, Rows, digest, fact, moment, options, training_data
from torch.nn.utils import prune
from torch.optim import lr_scheduler

EVALUATE = options.get("evaluate")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.data, self.sampler = Network(), training_data(), mixed.SkippingSampler()
        self.phase, self.has_switched = 0, False

    def train_dataloader(self):
        if options.get("own_skip") == "sampler":
            return torch.utils.data.DataLoader(Rows(12), 2, sampler=self.sampler)
        return torch.utils.data.DataLoader(
            self.hardest_rows() if "hard_rows" in options else self.data,
            options.get("batch", 2),
            shuffle=options.get("shuffle", False) and not {"stream", "own_skip"} & {*options},
            drop_last=options.get("drop_last", False),
            num_workers=options.get("workers", 0),
            persistent_workers="persistent" in options and "workers" in options,
            collate_fn=mixed.Collator() if "collator" in options else None,
        )

    @torch.no_grad()
    def hardest_rows(self):
        rows = [mixed.row(number) for number in range(30)]
        errors = [-self.network.head(self.network.body(each["x"])).abs().item() for each in rows]
        return torch.utils.data.Subset(rows, sorted(range(30), key=errors.__getitem__)[:12])

    def on_save_checkpoint(self, checkpoint):
        done = self.trainer.fit_loop.epoch_loop.batch_progress.current.processed
        checkpoint["own"] = {"layers": len(self.network.extra), "phase": self.phase, "done": done}

    def on_load_checkpoint(self, checkpoint):
        own = checkpoint["own"]
        for _ in range(own["layers"]):
            self.grow()
        self.phase = own["phase"]
        if "own_skip" in options:
            self.data.start, self.sampler.start = own["done"] * options.get("batch", 2), own["done"] * 2 % 12

    def load_state_dict(self, state, *args, **kwargs):
        if "network.body.weight_mask" in state:
            prune.custom_from_mask(self.network.body, "weight", state["network.body.weight_mask"])
        return super().load_state_dict(state, *args, **kwargs)

    def grow(self):
        layer = torch.nn.utils.skip_init(torch.nn.Linear, 1, 1, bias=False).requires_grad_(False)
        layer.weight.fill_(0.9)
        self.network.extra.append(layer)

    def on_train_epoch_start(self):
        epoch, rebuild = self.current_epoch, options.get("rebuild")
        mixed.begin_epoch()
        if "snapshots" in options:
            mixed.snapshot(self.network, epoch)
        if rebuild == "each_epoch":
            self.trainer.optimizers = [torch.optim.Adam(self.parameters(), 0.05 / (1 + epoch))]
        elif rebuild == "flag" and epoch >= 1 and not self.has_switched:
            self.has_switched = True
            self.trainer.optimizers = [torch.optim.AdamW(self.parameters(), 0.02)]
        elif rebuild in ("phase", "group") and epoch == 1 and not self.phase:
            self.phase = 1
            if rebuild == "phase":
                self.trainer.strategy.setup_optimizers(self.trainer)
            else:
                self.trainer.optimizers[0].add_param_group(
                    {"params": self.network.body.parameters(), "lr": 0.01}
                )
                self.network.body.zero_grad()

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
        if "grow" in options:
            self.grow()
        if "prune" in options and self.current_epoch == 0:
            prune.l1_unstructured(self.network.body, "weight", 0.5)
        if options.get("rebuild") == "at_end" and self.current_epoch == 0:
            self.trainer.optimizers = [torch.optim.Adam(self.parameters(), 0.02, betas=(0.8, 0.9))]
        moment(f"end of epoch {self.current_epoch}")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.05)
        if options.get("rebuild") == "phase" and self.phase:
            optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.5)
        elif options.get("rebuild") == "group":
            optimizer = torch.optim.Adam(self.network.head.parameters(), 0.05)
            if self.phase:
                optimizer.add_param_group({"params": self.network.body.parameters(), "lr": 0.01})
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


class Late(lightning.Callback, mixed.Installer):
    def on_train_batch_start(self, trainer, model, *_):
        self.before_step(trainer.global_step, model.network, trainer.optimizers[0])


class Ema(lightning.Callback):
    def setup(self, trainer, model, stage):
        self.average = mixed.Average(model.network)

    def on_train_batch_end(self, trainer, model, *_):
        self.average.update(model.network)

    def on_fit_end(self, trainer, model):
        fact("the end of the average", digest(self.average.model))

    def state_dict(self):
        return self.average.model.state_dict()

    def load_state_dict(self, state):
        self.average.model.load_state_dict(state)


class Clock(lightning.Callback, mixed.TimeLimit):
    def on_train_start(self, *_):
        self.begin()

    def on_train_batch_end(self, *_):
        self.check()


def callbacks():
    optional = {"count_steps": CountSteps, "count_epochs": CountEpochs, "freeze": Freeze}
    optional |= {"late": Late, "ema": Ema, "clock": Clock}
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
    strategy="auto" if WORLD == 1 else f"ddp_find_unused_parameters_{str(mixed.FINDS_UNUSED).lower()}",
    default_root_dir="out",
    max_epochs=options.get("epochs", 2),
    max_steps=options.get("max_steps", 9 if options.get("own_skip") == "stream" else -1),
    use_distributed_sampler="own_skip" not in options,
    accumulate_grad_batches=options.get("accumulate", 1),
    val_check_interval=EVALUATE if isinstance(EVALUATE, int) else None,
    num_sanity_val_steps=2 if "evaluate_first" in options else 0,
    reload_dataloaders_every_n_epochs=options.get("reload", int("hard_rows" in options)),
    callbacks=list(callbacks()),
    logger=options.get("logger", False),
    enable_checkpointing="save" in options,
    enable_progress_bar=False,
    enable_model_summary=False,
)
validation = torch.utils.data.DataLoader(
    Rows(8), 2, collate_fn=mixed.Collator() if "collator" in options else None
)
last = (
    max(glob.glob("out/**/checkpoints/*.ckpt", recursive=True), key=os.path.getmtime, default=None)
    if mixed.RESUMES
    else None
)
if last:
    os.write(1, b"the script resumes\n")
trainer.fit(model, val_dataloaders=validation if EVALUATE else None, ckpt_path=last)
if "snapshots" in options:
    mixed.show_snapshots()
fact("the end", f"step {trainer.global_step}, weights {digest(model)}")
if trainer.checkpoint_callback and trainer.checkpoint_callback.monitor:
    fact("the best", os.path.basename(trainer.checkpoint_callback.best_model_path))
