"""Times the adapters' hooks on real trainers, with the framework's own part of each hook emptied.

A whole step varies by more than the hooks cost. Usage: adapter_cost.py FOLDER_OF_THE_PATCH
"""

import importlib
import os
import socket
import sys
import time
import timeit

import lightning
import torch
import transformers

sys.path.insert(0, sys.argv[1])
importlib.import_module("hyperpod_graceful_patch.protocol")  # a rank has loaded these before it adapts
importlib.import_module("hyperpod_graceful_patch.codec")
os.environ["HYPERPOD_GRACEFUL_RANK_SOCKET"] = f"adapter-cost-{os.getpid()}"
agent = socket.create_server(f"\0adapter-cost-{os.getpid()}", family=socket.AF_UNIX)
CALLS = 20_000


def adapt(name):
    module = importlib.import_module(name)
    began = time.perf_counter()
    importlib.import_module("hyperpod_graceful_patch.rank.frameworks").adapt(name, module)
    print(f"  {name}: added to its import {(time.perf_counter() - began) * 1e3:.1f} ms")


def report(name, hooked, bare):
    with_us, without = (min(timeit.repeat(call, number=CALLS, repeat=15)) for call in (hooked, bare))
    print(f"  {name}: added to a step {(with_us - without) / CALLS * 1e6:.2f} µs")


class Trainer(transformers.Trainer):
    def _maybe_log_save_evaluate(self, *args, **kwargs):
        pass


class Measure(transformers.TrainerCallback):
    def on_train_end(self, *_, **__):
        words, empty = (None,) * 7, Trainer._maybe_log_save_evaluate
        hooked = trainer._maybe_log_save_evaluate
        report("transformers", lambda: hooked(*words, rate=0), lambda: empty(trainer, *words, rate=0))


adapt("transformers.trainer")
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
trainer = Trainer(
    transformers.GPT2LMHeadModel(config),
    transformers.TrainingArguments("out", max_steps=2, save_strategy="no", report_to="none", use_cpu=True),
    train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 32,
    callbacks=[Measure()],
)
trainer.train()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def on_train_end(self):
        loop = self.trainer.fit_loop.epoch_loop
        updates = loop.automatic_optimization.optim_progress.optimizer.step.total

        def step(end):
            updates.completed += 1
            end(loop, None)

        hooked = type(loop).on_advance_end
        report("lightning", lambda: step(hooked), lambda: step(hooked.__wrapped__))


lightning.pytorch.loops._TrainingEpochLoop.on_advance_end = lambda self, fetcher: None
adapt("lightning.pytorch.trainer.trainer")
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(max_steps=2, **options).fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
