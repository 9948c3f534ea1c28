"""A hand-written loop with Accelerate. Usage: with_accelerate.py CHECKPOINT_DIR EPOCHS"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from graceful import resumable
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
set_seed(0)
loader = DataLoader(torch.randn(64, 8), batch_size=4, shuffle=True)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)

run = resumable(sys.argv[1], model=model, optimizer=optimizer, schedule=schedule, scaler=accelerator.scaler)
for _epoch in run.epochs(int(sys.argv[2])):
    for _, batch in run.batches(loader):
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            accelerator.print(f"step {run.step}", flush=True)

accelerator.end_training()
