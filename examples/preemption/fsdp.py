"""A small language model under FSDP2, with sharded checkpoints. Usage: fsdp.py CHECKPOINT_DIR STEPS

It resumes on any number of ranks that divides the global batch. It needs torch 2.6 and torchdata.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoints import delete_older, latest, saved, should_save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchdata.stateful_dataloader import StatefulDataLoader

VOCABULARY, WIDTH, LAYERS, CONTEXT = 64, 32, 2, 16
SAMPLES, GLOBAL_BATCH = 48, 12
WARMUP_STEPS, SAVE_EVERY = 10, 5000


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True, bias=False
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1), device=tokens.device)
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


class Batches:
    """This rank's share of each global batch. The loader's place is then the same for any number of ranks."""

    def __iter__(self) -> Iterator[list[int]]:
        for epoch in itertools.count():
            order = torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(epoch))
            for batch in order.split(GLOBAL_BATCH):
                yield batch[dist.get_rank() :: dist.get_world_size()].tolist()


class ShardedState:
    """The model and the optimizer, in the form that torch.distributed.checkpoint can shard anew."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.both = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(*self.both), strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(*self.both, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def train(folder: Path, steps: int, device: str) -> None:
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = LanguageModel()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / WARMUP_STEPS))
    corpus = torch.randint(VOCABULARY, (SAMPLES, CONTEXT + 1))  # Your tokenized data set goes here.
    loader = StatefulDataLoader(corpus, batch_sampler=Batches())

    state = {"sharded": ShardedState(model, optimizer), "schedule": schedule, "loader": loader}
    last_step, checkpoint = latest(folder) or (0, None)
    if checkpoint:
        dcp.load(state, checkpoint_id=checkpoint)

    for step, batch in zip(range(last_step + 1, steps + 1), loader, strict=False):
        tokens = batch.to(device)
        nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}", flush=True)

        if should_save() or step % SAVE_EVERY == 0 or step == steps:
            path = folder / f"step-{step}"
            dcp.save(state, checkpoint_id=path)
            saved(step, path)
            delete_older(path)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(Path(sys.argv[1]), int(sys.argv[2]), "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()
