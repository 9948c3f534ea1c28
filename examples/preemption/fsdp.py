"""A small language model under FSDP2, with sharded checkpoints. Usage: fsdp.py CHECKPOINT_DIR EPOCHS

It resumes on any number of ranks that divides the global batch. It needs torch 2.6.
"""

import os
import sys

import torch
import torch.distributed as dist
from graceful import resumable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, WIDTH, LAYERS, CONTEXT = 64, 32, 2, 16
SAMPLES, GLOBAL_BATCH = 48, 12
WARMUP_STEPS = 10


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


def train(folder: str, epochs: int, device: str) -> None:
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = LanguageModel()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / WARMUP_STEPS))
    corpus = torch.randint(VOCABULARY, (SAMPLES, CONTEXT + 1))  # Your tokenized data set goes here.
    sampler = DistributedSampler(corpus)
    loader = DataLoader(corpus, GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)

    run = resumable(folder, model=model, optimizer=optimizer, schedule=schedule)
    for epoch in run.epochs(epochs):
        sampler.set_epoch(epoch)
        for _, batch in run.batches(loader):
            tokens = batch.to(device)
            nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {run.step}", flush=True)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(sys.argv[1], int(sys.argv[2]), "cuda" if on_gpu else "cpu")
    dist.destroy_process_group()
