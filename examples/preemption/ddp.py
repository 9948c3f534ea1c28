"""A hand-written loop that saves when it is preempted, and resumes. Usage: ddp.py CHECKPOINT_DIR STEPS"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

try:
    from hyperpod_graceful_rank import should_stop
except ImportError:  # the job runs without hyperpod-graceful

    def should_stop() -> bool:
        return False


checkpoint, steps = Path(sys.argv[1], "checkpoint.pt"), int(sys.argv[2])

dist.init_process_group("gloo")  # "nccl" on GPUs, with the model and the batch on the device
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
step = 0
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]

while step < steps and not should_stop():
    optimizer.zero_grad()
    batch = torch.randn(16, 8)
    torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)).backward()
    optimizer.step()
    step += 1
    if dist.get_rank() == 0:
        print(f"step {step}", flush=True)

if dist.get_rank() == 0:
    # Renamed once it is whole, so that a kill never leaves half a checkpoint.
    partial = checkpoint.with_suffix(".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, partial)
    partial.replace(checkpoint)
    print(f"saved at {step}", flush=True)
dist.barrier()
dist.destroy_process_group()
# Exit 0 means "finished" to the training operator, so unfinished work says otherwise.
sys.exit(0 if step == steps else 143)
