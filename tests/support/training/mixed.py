"""What the scripts of tests/support/random_scripts.py share: their options, data, network and output."""

import hashlib
import json
import os
import random
import sys

import numpy
import torch
from events import event, is_witness

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
options = json.loads(sys.argv[1])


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
    if kind := options.get("stream"):
        return (SizedStream if kind == "sized" else Stream)(count, noisy, shuffled=kind == "shuffled")
    return Rows(count, noisy)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
        self.dropout = torch.nn.Dropout(0.3 if options.get("dropout") else 0)
        self.scale = 1.0  # callbacks change it

    def forward(self, x):
        guess = self.head(self.dropout(self.body(x).tanh()))
        return self.scale * (guess - x.sum(1, keepdim=True)).square().mean()
