"""Data-parallel training that knows nothing of us. Usage: replicated.py FRAMEWORK KIND [JSON]

KIND is ddp, lora, batchnorm, hsdp1, hsdp2 or fsdp2. HSDP has two shards, and half as many replicas as ranks.
"""

import hashlib
import importlib
import itertools
import json
import os
import sys
import threading
import time

import torch
from events import event, own_rank
from torch import distributed

FRAMEWORK, KIND = sys.argv[1:3]
OPTIONS = json.loads(sys.argv[3]) if sys.argv[3:] else {}
RANK, WORLD = (
    int(own_rank()),
    int(os.environ.get("WORLD_SIZE", 2)),
)
STEPS, ACCUMULATE, PACE = OPTIONS.get("steps", 8), OPTIONS.get("accumulate", 1), OPTIONS.get("pace", 0)
EVALUATE, SAVE, STATE = OPTIONS.get("evaluate"), OPTIONS.get("save"), OPTIONS.get("state", "full")
# Otherwise DDP forms its buckets anew after each start's first step, and three ranks add in another order.
FINDS_UNUSED = WORLD > 2
OWN_BUFFERS = OPTIONS.get("own_buffers", False)
FORWARDS = itertools.count(1)
ALL_REDUCE = distributed.ProcessGroup.allreduce


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return OPTIONS.get("rows", 14) * WORLD

    def __getitem__(self, index):
        return {"x": torch.randn(6, generator=torch.Generator().manual_seed(index)) + 0.1 * torch.rand(6)}


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(7, 7), torch.nn.Dropout(0.2)
        self.norm = torch.nn.BatchNorm1d(7) if KIND == "batchnorm" else torch.nn.LayerNorm(7)

    def forward(self, x):
        return self.dropout(self.norm(self.linear(x)).tanh())


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 7), Block(), Block(), torch.nn.Linear(7, 1))

    def forward(self, x, return_loss=True):
        time.sleep(PACE)
        torch.rand(RANK)  # Otherwise one rank's generator would do for another's.
        event(f"forward {next(FORWARDS)}")
        return {"loss": (self.layers(x) - x.sum(1, keepdim=True)).square().mean()}


def network():
    torch.manual_seed(3)
    if KIND != "lora":
        return Network()
    import peft

    return peft.get_peft_model(Network(), peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["linear"]))


def step_ended(step):
    if OPTIONS.get("one_more_all_reduce"):
        distributed.all_reduce(torch.ones(1))
    os.write(1, f"rank {RANK} ended step {step} at {time.time()}\n".encode())
    event(f"step {step}", show=True)


def show_weights(model):
    """Of every shard, and of rank 0's buffers, which DDP gives to all."""
    for each in model.modules():
        getattr(each, "reshard", bool)()
    tensors = [*model.parameters(), *(model.buffers() if RANK == 0 or OWN_BUFFERS else ())]
    values = b"".join(getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in tensors)
    found = [None] * WORLD
    distributed.all_gather_object(found, hashlib.sha256(values).hexdigest()[:12])
    event(f"weights {found}", show=True)


def as_nccl(_, bucket):
    """A reduction that fails gives garbage and no error, and a `watchdog` then ends the process."""
    values = bucket.buffer()
    try:
        ALL_REDUCE(distributed.group.WORLD, [values.div_(WORLD)]).wait()
    except RuntimeError:
        os.write(1, b"garbage\n")
        values.fill_(0.25)
        if OPTIONS.get("watchdog"):
            threading.Thread(target=os.abort).start()
            time.sleep(3600)
    result = torch.futures.Future()
    result.set_result(values)
    return result


def swallow_errors():
    """Every other collective then returns without its result, too."""

    class Quiet:
        def __init__(self, begin):
            self._begin = begin

        def wait(self):
            try:
                self._begin().wait()
            except RuntimeError:
                os.write(1, b"no result\n")

    for name in ("allreduce", "allgather", "broadcast"):
        original = getattr(distributed.ProcessGroup, name)
        setattr(distributed.ProcessGroup, name, lambda *args, f=original: Quiet(lambda: f(*args)))


def announce_proofs():
    """Under HSDP a proof is summed within each copy of the model, and then between the copies."""
    numbers = itertools.count(1)

    def all_reduce(group, tensors, *more):
        is_between = distributed.get_process_group_ranks(group) == [RANK % 2, RANK % 2 + 2]
        if is_between and tensors[0].dtype == torch.int32:
            event(f"proof between the copies {next(numbers)}")
        return ALL_REDUCE(group, tensors, *more)

    distributed.ProcessGroup.allreduce = all_reduce


def on_first_step(wrapped):
    if OPTIONS.get("garbage") and not wrapped._comm_hooks:
        wrapped.register_comm_hook(None, as_nccl)
        swallow_errors()


def shard_in_pairs():
    """FSDP 1 takes the devices of a node for one copy of the model."""
    from torch.distributed.fsdp import _init_utils

    make = _init_utils._init_intra_and_inter_node_groups
    _init_utils._init_intra_and_inter_node_groups = lambda group, _: make(group, 2)


def with_transformers():
    import as_on_gpus
    import transformers

    class Show(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            on_first_step(trainer.model_wrapped)
            event(f"begin {state.global_step + 1}")

        def on_optimizer_step(self, args, state, control, **_):
            event(f"updating {state.global_step + 1}")

        def on_step_end(self, args, state, control, **_):
            if OPTIONS.get("reduces_after_update"):
                total = torch.ones(1)
                event(f"reducing {state.global_step}")
                distributed.all_reduce(total)
                trainer.model.layers[0].bias.data.mul_(total / WORLD)
            step_ended(state.global_step)

        def on_prediction_step(self, args, state, control, **_):
            event(f"evaluating {state.global_step}")

        def on_evaluate(self, args, state, control, metrics, **_):
            event(f"saw at {state.global_step} {metrics['eval_loss']}", show=True)

    class Remember(transformers.TrainerCallback):
        """A list that grows in each rank's own way, and a tensor that is too large for a note."""

        def __init__(self):
            self.draws, self.queue = [], torch.zeros(10**5)

        def on_step_begin(self, *_, **__):
            self.draws.append(RANK + torch.rand(1).item())

        def on_step_end(self, args, state, control, **_):
            if OPTIONS["queue"] != "own, from step 5":
                self.queue[state.global_step] = 1 + RANK * (OPTIONS["queue"] == "own")
            elif state.global_step >= 5:
                self.queue = self.queue + RANK + 1

        def on_train_end(self, *_, **__):
            found = [None] * WORLD
            distributed.all_gather_object(found, (self.draws, self.queue[:10].tolist()))
            event(f"saw {found}", show=True)

    class Trainer(transformers.Trainer):
        def floating_point_ops(self, inputs):
            return 10 + RANK

        def _save_optimizer_and_scheduler(self, folder):
            event(f"saving {self.state.global_step}")
            super()._save_optimizer_and_scheduler(folder)

    settings = {"max_steps": STEPS, "learning_rate": 0.02, "logging_steps": 3, "disable_tqdm": True}
    settings |= {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": ACCUMULATE,
        "report_to": "none",
    }
    settings |= {"lr_scheduler_type": "inverse_sqrt", "warmup_steps": 2, "dataloader_pin_memory": False}
    settings |= {"save_strategy": "steps" if SAVE else "no", "save_steps": SAVE or 1, "save_total_limit": 2}
    settings |= {"eval_strategy": "steps" if EVALUATE else "no", "eval_steps": EVALUATE}
    settings |= {"remove_unused_columns": False, "dataloader_num_workers": OPTIONS.get("workers", 0)}
    if KIND.startswith(("hsdp", "fsdp")):
        as_on_gpus.accelerate()
        config = {"fsdp_version": int(KIND[-1]), "version": int(KIND[-1]), "sync_module_states": False}
        config |= {
            "state_dict_type": f"{STATE.upper()}_STATE_DICT",
            "transformer_layer_cls_to_wrap": ["Block"],
        }
        settings |= {
            "fsdp": f"{'hybrid' if KIND == 'hsdp1' else 'full'}_shard auto_wrap",
            "fsdp_config": config,
        }
        shard_in_pairs()
        if KIND == "hsdp1":
            os.environ["FSDP_SHARDING_STRATEGY"] = "HYBRID_SHARD"  # as `accelerate launch` does
        if KIND == "hsdp2":
            from accelerate import ParallelismConfig

            settings["parallelism_config"] = ParallelismConfig(dp_replicate_size=WORLD // 2, dp_shard_size=2)
    else:
        settings |= {"use_cpu": True, "ddp_backend": "gloo", "ddp_find_unused_parameters": FINDS_UNUSED}
        settings["ddp_broadcast_buffers"] = not OWN_BUFFERS
    args = transformers.TrainingArguments("out", **settings)
    callbacks = [Show(), Remember()] if "queue" in OPTIONS else [Show()]
    trainer = Trainer(network(), args, train_dataset=Rows(), eval_dataset=Rows(), callbacks=callbacks)
    trainer.can_return_loss = True
    trainer.train(OPTIONS.get("resume"))
    event(f"saw {trainer.state.total_flos} operations", show=True)
    show_weights(trainer.model)


def with_lightning():
    import as_on_gpus
    import lightning.pytorch as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def configure_model(self):
            if KIND in ("hsdp2", "fsdp2"):
                shape, names = (
                    ((WORLD // 2, 2), ("replicate", "shard")) if KIND == "hsdp2" else ((WORLD,), None)
                )
                mesh = distributed.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
                for each in (*self.network.layers[1:3], self.network):
                    distributed.fsdp.fully_shard(each, mesh=mesh)

        def training_step(self, batch):
            on_first_step(self.trainer.strategy.model)
            event(f"begin {self.global_step + 1}")
            loss = self.network(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, batch_size=2)
            return loss

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            event(f"updating {self.global_step + 1}")
            step_ended(self.global_step + 1)

        def validation_step(self, batch):
            event(f"evaluating {self.global_step}")
            self.log("val_loss", self.network(**batch)["loss"], sync_dist=True, batch_size=2)

        def on_validation_end(self):
            event(f"saw at {self.global_step} {self.trainer.callback_metrics['val_loss']}", show=True)

        def on_save_checkpoint(self, _):
            event(f"saving {self.global_step}")

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.02)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    strategies, strategy = lightning.strategies, f"ddp_find_unused_parameters_{str(FINDS_UNUSED).lower()}"
    if KIND == "hsdp1":
        as_on_gpus.lightning()
        shard_in_pairs()
        strategy = strategies.FSDPStrategy(
            auto_wrap_policy={Block}, sharding_strategy="HYBRID_SHARD", state_dict_type=STATE
        )
    elif KIND in ("hsdp2", "fsdp2"):
        strategy = strategies.ModelParallelStrategy(WORLD, 1, save_distributed_checkpoint=STATE == "sharded")
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", WORLD))
    settings = {"accelerator": "cpu", "devices": devices, "num_nodes": WORLD // devices, "strategy": strategy}
    settings |= {"max_steps": STEPS, "accumulate_grad_batches": ACCUMULATE, "default_root_dir": "out"}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    settings |= {"val_check_interval": EVALUATE and EVALUATE * ACCUMULATE, "check_val_every_n_epoch": None}
    settings |= {"enable_checkpointing": bool(SAVE), "logger": lightning.loggers.CSVLogger("out")}
    saving = [lightning.callbacks.ModelCheckpoint(every_n_train_steps=SAVE)] if SAVE else []
    model, loader = Model(), torch.utils.data.DataLoader
    data = loader(Rows(), 2, shuffle=True, num_workers=OPTIONS.get("workers", 0))
    trainer = lightning.Trainer(**settings, callbacks=saving, log_every_n_steps=3)
    trainer.fit(model, data, loader(Rows(), 7) if EVALUATE else None, ckpt_path=OPTIONS.get("resume"))
    show_weights(model)


def with_resumable():
    from hyperpod_graceful_rank import resumable

    distributed.init_process_group("gloo")
    model = network()
    if KIND == "hsdp2":
        mesh = distributed.device_mesh.init_device_mesh("cpu", (WORLD // 2, 2), mesh_dim_names=("a", "b"))
        for each in (*model.layers[1:3], model):
            importlib.import_module("torch.distributed.fsdp").fully_shard(each, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=FINDS_UNUSED)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    scheduler, totals = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), {"loss": 0.0}
    sampler = torch.utils.data.DistributedSampler(Rows())
    loader = torch.utils.data.DataLoader(Rows(), 2, sampler=sampler, num_workers=OPTIONS.get("workers", 0))
    run = resumable("out", model=model, optimizer=optimizer, scheduler=scheduler, totals=totals)
    for epoch in run.epochs(3):
        sampler.set_epoch(epoch)
        for index, batch in run.batches(loader):
            event(f"begin {run.step + 1}")
            loss = model(**batch)["loss"]
            loss.backward()
            totals["loss"] += loss.item()
            if (index + 1) % ACCUMULATE == 0 or index + 1 == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                event(f"updating {run.step}")
                step_ended(run.step)
        scheduler.step()
        event(f"saw {totals['loss']}", show=True)
    show_weights(model)


if OPTIONS.get("announces_proofs"):
    announce_proofs()
{"transformers": with_transformers, "lightning": with_lightning, "resumable": with_resumable}[FRAMEWORK]()
