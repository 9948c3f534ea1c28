"""gloo ranks with no handler that all-reduce for ever. Once `go` exists, the last rank raises."""

import atexit
import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
os.write(1, f"rank {dist.get_rank()}: training\n".encode())
while True:
    dist.all_reduce(torch.ones(1))
    time.sleep(0.02)
    if os.path.exists("go") and dist.get_rank() == dist.get_world_size() - 1:
        atexit.register(time.sleep, 3)  # so it raises first and exits last
        atexit.register(dist.destroy_process_group)
        raise OSError("shard 17 is truncated")
