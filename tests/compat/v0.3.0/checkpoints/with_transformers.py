"""Usage: with_transformers.py. It waits while `hold STEP` exists.

Its dropout, its random collator, its counter and its copy of the first weights are in no stock checkpoint.
"""

import copy
import os
import time

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.layer, self.scale = torch.nn.Dropout(0.3), torch.nn.Linear(4, 1), 1.0

    def forward(self, x):
        target = x.sum(1, keepdim=True) + progress.first(x)
        return {"loss": self.scale * (self.layer(self.dropout(x)) - target).square().mean()}


class Progress(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.first, self.steps = copy.deepcopy(model.layer).requires_grad_(False), 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        model.scale = 1 + self.steps / 10
        if state.is_world_process_zero:
            os.write(1, f"step {state.global_step}\n".encode())
        while os.path.exists(f"hold {state.global_step}"):
            time.sleep(0.01)


def collate(batch):
    return {"x": torch.stack([row["x"] for row in batch]) + torch.rand(4)}


torch.manual_seed(0)
model, progress, rows = Model(), Progress(), [{"x": row} for row in torch.randn(20, 4)]
args = transformers.TrainingArguments(
    "out",
    max_steps=8,
    save_steps=2,
    save_total_limit=2,
    learning_rate=0.1,
    per_device_train_batch_size=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to="none",
)
transformers.Trainer(model, args, collate, rows, callbacks=[progress]).train()
if args.process_index == 0:
    os.write(1, f"weights {model.layer.weight[0].tolist()}\n".encode())
torch.distributed.destroy_process_group()
