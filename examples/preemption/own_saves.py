"""A DDP loop that saves and loads by itself, in one file. Usage: own_saves.py CHECKPOINT_DIR STEPS"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from checkpoints import delete_older, latest, saved, should_save

SAVE_EVERY = 5000

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)

dist.init_process_group("gloo")  # On GPUs it is "nccl", with the model and the batch on the device.
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())

last_step, checkpoint = latest(folder) or (0, None)
if checkpoint:
    state = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])

for step in range(last_step + 1, steps + 1):
    # The batch depends only on the step and the rank, so a resumed run sees the same data.
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * world + rank))
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}", flush=True)

    if should_save() or step % SAVE_EVERY == 0 or step == steps:
        path = folder / f"step-{step}.pt"
        if rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        saved(step, path)
        delete_older(path)

dist.destroy_process_group()
