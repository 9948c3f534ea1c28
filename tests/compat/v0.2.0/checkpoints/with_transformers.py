"""Usage: with_transformers.py OUTPUT_DIR, with any of strftime's codes. It waits while `hold STEP` exists."""

import os
import sys
import time

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": (self.layer(x) - x.sum(1, keepdim=True)).square().mean()}


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            os.write(1, f"step {state.global_step}\n".encode())
        while os.path.exists(f"hold {state.global_step}"):
            time.sleep(0.01)


torch.manual_seed(0)
model, rows = Model(), [{"x": row} for row in torch.randn(32, 4)]
args = transformers.TrainingArguments(
    time.strftime(sys.argv[1]),
    max_steps=8,
    save_steps=2,
    save_total_limit=1,
    learning_rate=0.1,
    per_device_train_batch_size=2,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to="none",
)
transformers.Trainer(model, args, train_dataset=rows, callbacks=[Progress()]).train()
if args.process_index == 0:
    os.write(1, f"weights {model.layer.weight[0].tolist()}\n".encode())
torch.distributed.destroy_process_group()
