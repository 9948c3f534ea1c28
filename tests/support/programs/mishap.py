"""gloo ranks that all-reduce for ever. Once `go` exists, the last rank hangs or runs out of memory."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def read_next_shard():
    os.write(1, b"reading a shard\n")
    time.sleep(3600)


signal.signal(signal.SIGTERM, lambda *_: None)  # as a script does that means to save after its step
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
os.write(1, f"rank {rank}: training\n".encode())
while not (rank == world - 1 and os.path.exists("go")):
    dist.all_reduce(torch.ones(1))
    time.sleep(0.02)
if sys.argv[1] == "hang":
    read_next_shard()
batches = [b"x" * 2**26 for _ in range(24)]  # 1.5 GiB, and no more where no limit is enforced
