"""A hand-written DDP loop. Usage: ddp.py CHECKPOINT_DIR EPOCHS"""

import sys

import torch
import torch.distributed as dist
from graceful import resumable
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")  # On GPUs it is "nccl", with the model and the batch on the device.
torch.manual_seed(0)
samples = torch.randn(64, 8)
sampler = DistributedSampler(samples)
loader = DataLoader(samples, batch_size=8, sampler=sampler)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
totals = {"loss": 0.0}

run = resumable(sys.argv[1], model=model, optimizer=optimizer, scheduler=scheduler, totals=totals)
for epoch in run.epochs(int(sys.argv[2])):
    sampler.set_epoch(epoch)
    totals["loss"] = 0.0
    for _, batch in run.batches(loader):
        loss = nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        totals["loss"] += loss.item()
        if dist.get_rank() == 0:
            print(f"step {run.step}", flush=True)
    scheduler.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: mean loss {totals['loss'] / len(loader)}", flush=True)

dist.destroy_process_group()
