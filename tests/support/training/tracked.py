"""Logs each step's loss. Usage: tracked.py FRAMEWORK TRACKER [OPENER]

The framework opens the tracker's run, unless OPENER is "script", or "chosen" for an id of the script's.
"""

import os
import sys

import torch
from events import event

framework, tracker, opener = [*sys.argv[1:], ""][:3]
torch.manual_seed(0)
rows = [{"x": x} for x in torch.randn(16, 4)]

if opener and tracker == "wandb":
    import wandb

    wandb.init(id="chosen" if opener == "chosen" else None)
elif opener:
    import mlflow

    mlflow.start_run()
    mlflow.log_param("port", os.environ["MASTER_PORT"])  # It differs at each start.


def with_transformers():
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            event(f"step {state.global_step}", show=True)

    settings = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "logging_steps": 1}
    settings |= {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "log_level": "info"}
    args = transformers.TrainingArguments("out", report_to=[tracker], **settings)
    transformers.Trainer(Model(4, 1), args, train_dataset=rows, callbacks=[Steps()]).train()


def with_lightning():
    import lightning
    from lightning.pytorch import loggers

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"width": 4})
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch["x"]).square().mean())
            return loss

        def on_train_batch_end(self, *_):
            event(f"step {self.global_step}", show=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logger = {
        "wandb": loggers.WandbLogger,
        "mlflow": loggers.MLFlowLogger,
        "tensorboard": lambda: loggers.TensorBoardLogger("out"),
    }[tracker]()
    settings = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    trainer = lightning.Trainer(max_epochs=1, default_root_dir="out", logger=logger, **settings)
    trainer.fit(Model(), torch.utils.data.DataLoader(rows, 2))


globals()[f"with_{framework}"]()
