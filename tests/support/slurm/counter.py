"""A loop of its own that needs no torch, and so starts at once. Usage: counter.py [FOLDER [NAME]]

Files steer it: `hurry`, `fail RANK`, and `hold`, which keeps it from finishing its save.
"""

import os
import sys
import time
from pathlib import Path

os.environ.setdefault("RANK", os.environ.get("SLURM_PROCID", "0"))
os.environ.setdefault("WORLD_SIZE", os.environ.get("SLURM_NTASKS", "1"))
try:
    import hyperpod_graceful_rank as graceful
except ImportError:
    graceful = None

STEPS = 2000
rank, folder = int(os.environ["RANK"]), Path(sys.argv[1] if sys.argv[1:] else "out")
name = sys.argv[2] if sys.argv[2:] else "step"
folder.mkdir(exist_ok=True)
last, _ = (graceful and graceful.latest(folder)) or (0, None)
for step in range(last + 1, STEPS + 1):
    if not os.path.exists("hurry"):
        time.sleep(0.1)  # This is the step's work.
    if os.path.exists(f"fail {rank}"):
        raise OSError("shard 17 is truncated")
    if rank == 0:
        os.write(1, f"step {step}\n".encode())
    if graceful and (graceful.should_save() or step == STEPS):
        while os.path.exists("hold"):
            time.sleep(0.01)
        (folder / f"{name}-{step}").touch()
        graceful.saved(step, folder / f"{name}-{step}")
