"""A hand-written loop with `resumable()`, in the shape that its options ask for. Usage: SCRIPT JSON

An epoch has four batches on two ranks. Lines that start with "saw" or "weights" show what a run did.
"""

import contextlib
import copy
import json
import os
import random
import sys

import as_on_gpus
import torch
import torch.distributed as dist
from events import event
from hyperpod_graceful_rank import resumable, should_save
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

options = json.loads(sys.argv[1])
option = options.get
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
random.seed(rank)
ROWS = torch.randn(32, 8) + float(os.environ.get("SHIFT", 0))


class Noisy(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index] + torch.rand(8) * random.random() * option("noise", 0.1)


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(rank, len(ROWS), world))


class Counter:
    """An object of the script's own, whose state differs between the ranks."""

    def __init__(self):
        self.seen, self.large = 0.0, torch.zeros(option("large", 1))

    def state_dict(self):
        event(f"state {run.step if 'run' in globals() else 0}")
        return {"seen": self.seen, "large": self.large}

    def load_state_dict(self, state):
        self.seen, self.large = state["seen"], state["large"]


def make_model():
    norm = nn.BatchNorm1d(16) if option("batch_norm") else nn.Identity()
    model = nn.Sequential(
        nn.Linear(8, 16), norm, nn.Tanh(), nn.Dropout(option("dropout", 0.2)), nn.Linear(16, 2)
    )
    if option("unused"):
        model.spare = nn.Identity()
        model.spare.weight = nn.Parameter(torch.ones(4))
    return model


def wrap(model):
    kind = option("wrap", "ddp")
    if kind == "fsdp1":
        as_on_gpus.torch_itself()
        policy = fsdp.wrap.ModuleWrapPolicy([nn.Linear])
        settings = {"device_id": torch.device("cpu"), "use_orig_params": option("original", True)}
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, **settings)
    if kind in ("fsdp2", "hsdp"):
        shape, names = ((2, world // 2), ("copy", "shard")) if kind == "hsdp" else ((world,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fsdp.fully_shard(model[0], mesh=mesh)
        return fsdp.fully_shard(model, mesh=mesh)
    model = nn.parallel.DistributedDataParallel(model)
    return torch.compile(model, backend="eager") if kind == "compiled" else model


def make_loader():
    workers = {"num_workers": option("workers", 0), "persistent_workers": option("persistent", False)}
    if option("data") == "stream":
        return DataLoader(Stream(), 8 // world)
    if option("data") == "list":
        return list(ROWS[torch.randperm(len(ROWS))][rank::world].split(4))
    if option("data") == "shuffled":
        generator = torch.Generator().manual_seed(rank)
        return DataLoader(Noisy(), 8, shuffle=True, generator=generator, **workers)
    return DataLoader(Noisy(), 8 // world, sampler=DistributedSampler(Noisy()), **workers)


def show_weights():
    is_flat = option("wrap") == "fsdp1"
    with fsdp.FullyShardedDataParallel.summon_full_params(model) if is_flat else contextlib.nullcontext():
        found = [*model.parameters(), *model.buffers(), *(average.parameters() if average else ())]
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]
        values = torch.cat([each.detach().double().flatten() for each in whole])
    event(f"weights {hash(tuple(values.tolist()))} {values.abs().sum().item()}", show=True)


def train_on(index, batch):
    if option("overflows") == index:
        batch = batch * float("inf")
    loss = nn.functional.mse_loss(model(batch), batch[:, :2])
    if option("zeroes_first"):
        model.zero_grad()
    (scaler.scale(loss) if scaler else loss).backward()
    counter.seen += batch.nan_to_num(0, 0, 0).sum().item()
    counter.large += 1
    totals["losses"].append(loss.nan_to_num().item())
    totals["batches"] += 1
    if totals["batches"] % option("accumulate", 1):
        return loss
    if option("clips"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    for at, optimizer in enumerate(optimizers):
        if at == 0 or index % 2:  # A second optimizer gathers the gradients of two batches.
            scaler.step(optimizer) if scaler else optimizer.step()
            if not option("zeroes_first"):
                optimizer.zero_grad()
    with torch.no_grad():
        for each in () if optimizers else model.parameters():
            each -= 0.05 * each.grad
            each.grad = None
        for old, new in zip(average.parameters(), model.parameters(), strict=True) if average else ():
            old.lerp_(new, 0.1)
    if scaler:
        scaler.update()
    event(f"saw {run.step} {index} {loss.item()} {counter.seen} {counter.large.sum()}", show=True)
    event(f"step {run.step}", show=True)
    return loss


def evaluate(epoch):
    model.eval()
    event(f"evaluating {epoch}")
    batches = run.batches(validation) if option("validates") else enumerate([ROWS + torch.rand(8)])
    with torch.no_grad():
        return sum(model(batch).sum().item() for _, batch in batches)


model = make_model()
average = wrap(copy.deepcopy(model)).requires_grad_(False) if option("average") else None
model = wrap(model)
parameters, count = list(model.parameters()), option("optimizers", 1)
optimizers = [torch.optim.AdamW(parameters[at::count], option("lr", 0.02)) for at in range(count)]
scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5) if optimizers else None
scaler = torch.amp.GradScaler("cpu", growth_interval=2) if option("overflows") else None
totals, counter, loader = {"losses": [], "batches": 0}, Counter(), make_loader()
validation = DataLoader(Noisy(), 16, num_workers=1, persistent_workers=True)
other = DataLoader(Noisy(), 16, shuffle=True, generator=torch.Generator().manual_seed(rank))
torch.manual_seed(rank)

if option("state_fails") and rank:
    model.register_state_dict_post_hook(lambda *_: 1 / 0)

objects = {"model": model, "average": average, "scheduler": scheduler, "scaler": scaler, "totals": totals}
objects |= {f"optimizer{at}": each for at, each in enumerate(optimizers)}
objects = {name: each for name, each in objects.items() if name not in option("forgets", ())}
run = resumable("out", counter=counter, **objects)

if option("data") == "none":
    for number in run.steps(2, 10):
        train_on(number, torch.randn(4, 8))
for epoch in run.epochs(option("epochs", 3)) if option("data") != "none" else ():
    model.train()
    totals["losses"] = []
    if scheduler and option("schedules_first"):
        scheduler.step()
    if option("data") == "list":
        loader = make_loader()
    elif hasattr(loader.sampler, "set_epoch"):
        loader.sampler.set_epoch(epoch)
    for index, batch in run.batches(other) if option("two_passes") else ():
        train_on(index, batch)
    for index, batch in enumerate(loader) if option("reads_itself") else run.batches(loader):
        assert not (option("asks") and should_save())
        if "RAISES" in os.environ and run.step == int(os.environ["RAISES"]):
            raise ValueError("the script's own error")
        if option("needs_local") and run.step:
            print(loss.item(), file=sys.stderr)  # noqa: F821  # A resumed run does not have it.
        loss = train_on(index, batch)
        if index == option("last_index"):
            break
    if scheduler and not option("schedules_first"):
        scheduler.step()
    event(f"saw epoch {epoch} {loss.item()} {sum(totals['losses'])} {evaluate(epoch)}", show=True)
    if epoch == option("last_epoch"):
        break

if option("second_stage"):
    run = resumable("out", counter=counter, **objects)
    for index, batch in run.batches(loader):
        train_on(index, batch)
        event(f"second stage {run.step}")

event("after the loop")
show_weights()
dist.destroy_process_group()
