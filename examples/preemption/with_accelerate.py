"""An Accelerate loop that saves with save_state. Usage: with_accelerate.py CHECKPOINT_DIR STEPS"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from checkpoints import delete_older, latest, saved, should_save
from torch import nn
from torch.utils.data import DataLoader

SAMPLES, SAVE_EVERY = 64, 5000

folder, steps = Path(sys.argv[1]), int(sys.argv[2])

# With this, an epoch's order depends only on the seed and the epoch's number.
seedable = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
accelerator = Accelerator(cpu=not torch.cuda.is_available(), dataloader_config=seedable)
set_seed(0)
# Without a generator of its own, a loader draws from the one that dropout uses, and a resume differs.
loader = DataLoader(torch.randn(SAMPLES, 8), batch_size=8, shuffle=True, generator=torch.Generator())
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)


def batches(done: int) -> Iterator[torch.Tensor]:
    """The batches that follow so many steps."""
    first_epoch, skipped = divmod(done, len(loader))
    for epoch in itertools.count(first_epoch):
        loader.set_epoch(epoch)
        yield from itertools.islice(loader, skipped, None)
        skipped = 0


last_step, checkpoint = latest(folder) or (0, None)
if checkpoint:
    accelerator.load_state(checkpoint)

for step, batch in zip(range(last_step + 1, steps + 1), batches(last_step), strict=False):
    accelerator.backward(nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True)))
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}", flush=True)

    if should_save() or step % SAVE_EVERY == 0 or step == steps:
        path = folder / f"step-{step}"
        accelerator.save_state(path)
        saved(step, path)
        delete_older(path)

accelerator.end_training()
