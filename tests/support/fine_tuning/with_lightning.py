"""Fine-tunes a language model with Lightning, and knows nothing of us. Usage: with_lightning.py MODEL"""

import os

import corpus
import lightning
import torch
import transformers


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = corpus.pretrained()

    def training_step(self, batch):
        return self.model(**batch).loss

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        corpus.show(f"step {self.global_step + 1}")

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=2, sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            corpus.show(f"evaluated {self.global_step} {self.trainer.callback_metrics['val_loss'].item()}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 5e-5)
        steps = self.trainer.estimated_stepping_batches
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Ema(lightning.pytorch.callbacks.WeightAveraging):
    """It swaps the average in for each validation, and in the end."""

    def __init__(self):
        super().__init__(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.8))


def loader(rows, shuffle):
    return torch.utils.data.DataLoader(rows, 2, shuffle=shuffle, collate_fn=corpus.collate)


lightning.seed_everything(7)
model, ranks = Model(), int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ["SLURM_NTASKS_PER_NODE"])
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=ranks,
    num_nodes=int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"]) // ranks,
    default_root_dir="out",
    max_epochs=2,
    accumulate_grad_batches=2,
    callbacks=[Ema()],
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, loader(corpus.training, shuffle=True), loader(corpus.validation, shuffle=False))
corpus.show_weights(model)
