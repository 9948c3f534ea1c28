"""Usage: with_loop.py. It waits while `hold STEP` exists."""

import json
import os
import time
from pathlib import Path

from hyperpod_graceful_rank import latest, saved, should_save

is_first = os.environ["RANK"] == "0"
last, path = latest("out") or (0, None)
weights = json.loads(Path(path).read_text()) if path else [1.0]
for step in range(last + 1, 9):
    weights = [weights[0] * 0.9 + step]
    if is_first:
        os.write(1, f"step {step}\n".encode())
    while os.path.exists(f"hold {step}"):
        time.sleep(0.01)
    if should_save() or step % 2 == 0:
        if is_first:
            Path(f"out/step-{step}.json").write_text(json.dumps(weights))
        saved(step, f"out/step-{step}.json")
if is_first:
    os.write(1, f"weights {weights}\n".encode())
