"""DDP with DataLoader workers, which needs more batches after the signal than were prefetched."""

import os
import signal

import torch
import torch.distributed as dist

received = []
signal.signal(signal.SIGTERM, lambda *_: received.append(1))
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
batches = iter(torch.utils.data.DataLoader(torch.randn(1_000_000, 4), batch_size=2, num_workers=2))


def step():
    model(next(batches)).sum().backward()
    stop = torch.tensor(len(received))
    dist.all_reduce(stop)
    return stop.item() > 0


step()
os.write(1, f"rank {dist.get_rank()}: training\n".encode())
while not step():
    pass
for _ in range(50):
    step()
os.write(1, f"rank {dist.get_rank()}: saved\n".encode())
dist.destroy_process_group()
