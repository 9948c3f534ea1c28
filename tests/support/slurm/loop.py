"""The DDP loop of the examples, as a Slurm user starts it. It is slow until there is a file `hurry`."""

import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from checkpoints import delete_older, latest, saved, should_save

STEPS = 1500

rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
world = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo", rank=rank, world_size=world)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())

folder = Path("out")
folder.mkdir(exist_ok=True)
last_step, checkpoint = latest(folder) or (0, None)
if checkpoint:
    state = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])

for step in range(last_step + 1, STEPS + 1):
    if not os.path.exists("hurry"):
        time.sleep(0.1)  # This is the step's work.
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * world + rank))
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        os.write(1, f"step {step}\n".encode())
    if should_save() or step == STEPS:
        path = folder / f"step-{step}.pt"
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        saved(step, path)
        delete_older(path)

if rank == 0:
    os.write(
        1, f"weights {hashlib.sha256(repr(model.module.weight.tolist()).encode()).hexdigest()}\n".encode()
    )
dist.destroy_process_group()
