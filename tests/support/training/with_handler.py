"""A DDP script that saves when any rank gets SIGTERM, and knows nothing of us."""

import os
import signal

import torch
import torch.distributed as dist
from events import event, show_weights

received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(1))
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(7)
model, step = torch.nn.Linear(4, 1), 0
if os.path.exists("saved.pt"):
    weights, step = torch.load("saved.pt", weights_only=True)
    model.load_state_dict(weights)
event(f"world {dist.get_world_size()}", show=True)

while step < 6:
    step += 1
    event(f"begin {step}")
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * step + rank))
    model.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.data -= 0.01 * parameter.grad
    event(f"step {step}", show=True)
    stop = torch.tensor(len(received))
    dist.all_reduce(stop)
    if stop:
        event(f"saving {step}")
        dist.barrier(dist.new_group())  # as sharded checkpoints do, it needs torch's store
        if rank == 0:
            torch.save((model.state_dict(), step), "saved.pt")
        dist.barrier()
        event(f"saved {step}")
        break
else:
    show_weights(model)
dist.destroy_process_group()
