"""What the scripts of tests/support/random_scripts.py share: their options, data, network and output."""

import copy
import hashlib
import json
import os
import random
import sys
import time

import numpy
import torch
from events import event, is_witness

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
options = json.loads(sys.argv[1])
RESUMES = "careful" in options or "RESUME" in os.environ  # whether the script asks for its last checkpoint
# Otherwise DDP forms its buckets anew after each start's first step, and three ranks add in another order.
FINDS_UNUSED = "freeze" in options or WORLD > 2


def moment(name):
    """A place where every rank passes, so that a test can disturb the run there."""
    if RANK == 0 and not is_witness():
        os.write(1, f"moment {name}\n".encode())
    event(name)


def fact(name, value):
    """Something that must not depend on whether the run was disturbed."""
    if not is_witness():
        os.write(1, f"fact {name} on rank {RANK}: {value}\n".encode())


def digest(module):
    values = b"".join(each.numpy().tobytes() for each in module.state_dict().values())
    return hashlib.sha256(values).hexdigest()[:12]


def row(number, noisy=False):
    x = torch.randn(4, generator=torch.Generator().manual_seed(number))
    if noisy:
        x = x + 0.1 * (torch.rand(4) + random.random() + numpy.random.rand())
    return {"number": number, "x": x}


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, noisy=False):
        self.count, self.noisy = count, noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return row(index, self.noisy)


class Skipping(torch.utils.data.IterableDataset):
    """It is told where to start, so that nothing is read twice."""

    start = 0

    def __iter__(self):
        return map(row, range(self.start, 400))


class SkippingSampler(torch.utils.data.Sampler):
    start = 0

    def __len__(self):
        return 12

    def __iter__(self):
        start, self.start = self.start, 0
        return iter(range(start, 12))


class Collator:
    """It adds noise from a generator of its own, which it makes in whichever process it is called in."""

    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(5)
        batch = torch.utils.data.default_collate(rows)
        return {**batch, "x": batch["x"] + 0.1 * torch.rand(4, generator=self.generator)}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, noisy, shuffled):
        self.count, self.noisy, self.shuffled = count, noisy, shuffled

    def __iter__(self):
        numbers = torch.randperm(self.count).tolist() if self.shuffled else range(self.count)
        return (row(number, self.noisy) for number in numbers)


class SizedStream(Stream):
    def __len__(self):
        return self.count


def training_data():
    count, noisy = options.get("rows", 12), options.get("augment", False)
    if options.get("own_skip") == "stream":
        return Skipping()
    if kind := options.get("stream"):
        return (SizedStream if kind == "sized" else Stream)(count, noisy, shuffled=kind == "shuffled")
    return Rows(count, noisy)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
        self.dropout = torch.nn.Dropout(0.3 if options.get("dropout") else 0)
        self.extra = torch.nn.Sequential()  # it may grow
        self.scale = 1.0  # callbacks change it

    def forward(self, x):
        guess = self.head(self.dropout(self.body(x).tanh()))
        loss = self.scale * (self.extra(guess) - x.sum(1, keepdim=True)).square().mean()
        return loss * hidden(loss) if "closure" in options and self.training else loss


def _running_mean():
    mean = 1.0

    def scale(loss):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * min(2.0, loss.item() + 1.1)
        return 1 / mean

    return scale


hidden = _running_mean()


def begin_epoch():
    global hidden
    if options.get("closure") == "each_epoch":
        hidden = _running_mean()


class Installer:
    """From the third step on, it installs something once, and a flag remembers that."""

    def __init__(self):
        self.installed, self.calls = False, 0

    def before_step(self, step, network, optimizer):
        if step >= 2 and not self.installed:
            self.installed = True
            if (kind := options["late"]) == "hook":
                network.head.weight.register_hook(lambda gradient: gradient * 0.1)
            elif kind == "layer":
                network.dropout = torch.nn.Softsign()
            elif kind == "after_update":  # The step's loss and gradients do not show it.
                optimizer.register_step_post_hook(lambda *_: network.head.weight.data.mul_(0.9))
            else:
                self.damp = lambda tensor: tensor.data.mul_(0.99)
        if self.installed and options["late"] == "helper":
            self.damp(network.head.bias)


class Average:
    """It updates a model of its own through a list of that model's tensors."""

    def __init__(self, network):
        self.model = copy.deepcopy(torch.nn.Sequential(network.head)).requires_grad_(False)
        self.tensors = None if options["ema"] == "lazy" else list(self.model.state_dict().values())

    def update(self, network):
        self.tensors = self.tensors or list(self.model.state_dict().values())
        for average, weight in zip(self.tensors, network.head.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.3)


class TimeLimit:
    """No start takes this long, but the time between two may."""

    def begin(self):
        self.began, self.deadline = time.monotonic(), time.time() + 3600

    def check(self):
        assert time.time() < self.deadline and 0 <= time.monotonic() - self.began < 3600


def snapshot(network, epoch):
    if RANK == 0:
        os.makedirs("out", exist_ok=True)
        torch.save(network.head.state_dict(), f"out/snapshot-{epoch}.pt")


def show_snapshots():
    for name in (
        sorted(name for name in os.listdir("out") if name.startswith("snapshot")) if RANK == 0 else ()
    ):
        fact(f"the end of {name}", torch.load(f"out/{name}")["weight"].sum().item())
