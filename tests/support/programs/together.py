"""gloo ranks that agree to stop when any is signalled, take two seconds to save, and resume.

The save also waits while there is a file named `hold`.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

received = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: received.append(1))
dist.init_process_group("gloo")
rank, shared = dist.get_rank(), Path("/shared")


def say(text):
    os.write(1, f"rank {rank}: {text}\n".encode())


step = int((shared / "step").read_text()) if (shared / "step").exists() else 0
say(f"training from step {step} in a world of {dist.get_world_size()}")
last = step + 3 if step or "--short" in sys.argv else None
while step != last:
    step += 1
    stop = torch.tensor(len(received))
    dist.all_reduce(stop)
    if stop:
        time.sleep(2)
        while (shared / "hold").exists():
            time.sleep(0.05)
        dist.barrier()  # a sharded checkpoint is whole only if every rank lives to here
        if rank == 0:
            (shared / "step").write_text(str(step))
        say(f"saved step {step} after {len(received)} signal(s)")
        break
    time.sleep(0.1)
else:
    say("finished")
dist.destroy_process_group()
