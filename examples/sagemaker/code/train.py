"""Stands in for a training script: says how it was launched, reports a loss and saves a checkpoint.

It fits one number and needs no data, so a job is over as soon as its instances have started.
"""

import argparse
import json
import os
import sys
from pathlib import Path

TARGET = 3.0
STEPS = 20


def report(line: str) -> None:
    # One write a line, since the ranks share a log and print() writes the newline separately.
    sys.stdout.write(f"{line}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning_rate", type=float, default=0.1)
    learning_rate = parser.parse_args().learning_rate

    # torchrun sets both. "rank 0 of 1" on an instance with several GPUs means that it never ran.
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    report(f"rank {rank} of {world_size}")

    weight = 0.0
    for _ in range(STEPS):
        weight -= learning_rate * 2 * (weight - TARGET)

    if rank == 0:
        report(f"loss={(weight - TARGET) ** 2:.12f}")
        checkpoints = Path(os.environ["SM_MODEL_DIR"]).with_name("checkpoints")  # /opt/ml/checkpoints
        checkpoints.mkdir(exist_ok=True)
        # Named by host: the hosts of a job share one S3 prefix.
        (checkpoints / f"{os.environ['SM_CURRENT_HOST']}.json").write_text(json.dumps({"weight": weight}))


if __name__ == "__main__":
    main()
