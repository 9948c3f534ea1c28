"""Sharded training that knows nothing of us. Usage: sharded.py FRAMEWORK SHARDING STATE MODEL [JSON]

SHARDING is ddp, fsdp1, fsdp2, zero1, zero2 or zero3. STATE is full or sharded.
MODEL is whole, lora or reference.
"""

import copy
import hashlib
import json
import os
import sys

import as_on_gpus
import torch
import transformers
from events import event

FRAMEWORK, SHARDING, STATE, MODEL = sys.argv[1:5]
OPTIONS = json.loads(sys.argv[5]) if sys.argv[5:] else {}
WORLD, ZERO = int(os.environ["WORLD_SIZE"]), SHARDING.startswith("zero") and int(SHARDING[-1])
ROPE = OPTIONS.pop("rope", None)


def llama():
    """Its sizes are odd, so that the shards are padded."""
    transformers.set_seed(3)
    sizes = {"vocab_size": 61, "hidden_size": 6, "intermediate_size": 7, "num_hidden_layers": 2}
    more = {"rope_scaling": {"rope_type": ROPE, "factor": 2.0}, "max_position_embeddings": 6} if ROPE else {}
    config = transformers.LlamaConfig(
        **sizes, head_dim=4, num_attention_heads=1, attention_dropout=0.1, **more
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model):
    import peft

    if MODEL != "lora":
        return model
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    )


def rows(count, length=5):
    tokens = torch.randint(61, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "labels": each} for each in tokens]


def show_weights(model):
    """Those of every rank's shards."""
    digest = hashlib.sha256()
    for each in model.modules():
        getattr(each, "reshard", bool)()
    for each in model.parameters():
        if hasattr(each, "ds_tensor"):
            values = each.ds_tensor[
                : max(0, each.ds_numel - torch.distributed.get_rank() * len(each.ds_tensor))
            ]
        else:
            values = each.to_local() if hasattr(each, "to_local") else each
        digest.update(values.detach().numpy().tobytes())
    found = [None] * WORLD
    torch.distributed.all_gather_object(found, digest.hexdigest()[:12])
    event(f"weights {found}", show=True)


def zero_config():
    gathers = {"stage3_gather_16bit_weights_on_model_save": STATE == "full"}
    small = {"reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4, "stage3_prefetch_bucket_size": 100}
    return {
        "zero_optimization": {"stage": ZERO, "stage3_param_persistence_threshold": 10, **small, **gathers}
    }


def with_transformers():
    class Show(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            event(f"step {state.global_step}", show=True)

        def on_prediction_step(self, args, state, control, **_):
            event(f"evaluating {state.global_step}")

        def on_log(self, args, state, control, logs, **_):
            event(f"saw {logs.get('loss')} {logs.get('grad_norm')} {logs.get('eval_loss')}", show=True)

    settings = {"output_dir": "out", "max_steps": 7, "learning_rate": 0.02, "logging_steps": 1, "bf16": False}
    settings |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "save_strategy": "no"}
    settings |= {"gradient_accumulation_steps": 2, "disable_tqdm": True, "report_to": "none"}
    settings |= {"dataloader_pin_memory": False, "ddp_find_unused_parameters": False}
    if ZERO:
        automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        settings["deepspeed"] = zero_config() | automatic
    elif SHARDING != "ddp":
        config = {"version": int(SHARDING[-1]), "state_dict_type": f"{STATE.upper()}_STATE_DICT"}
        config["sync_module_states"] = False  # Only GPUs can.
        settings |= {
            "fsdp": "full_shard auto_wrap",
            "fsdp_config": {"fsdp_version": config["version"], **config},
        }
    if SHARDING == "ddp":
        settings |= {"use_cpu": True, "ddp_backend": "gloo"}
    else:
        as_on_gpus.accelerate()
    if MODEL == "reference":
        trainer = dpo(settings | OPTIONS)
    else:
        args = transformers.TrainingArguments(**settings | OPTIONS)
        # With dynamic RoPE, only rank 1 meets a row that is longer than the model's own limit.
        evaluation = [*rows(2), *rows(2, 9 if ROPE else 5), *rows(12)]
        trainer = transformers.Trainer(
            with_lora(llama()), args, train_dataset=rows(32), eval_dataset=evaluation
        )
    trainer.add_callback(Show())
    trainer.train()
    assert SHARDING == "ddp" or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    show_weights(trainer.model)


def dpo(settings):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(61)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    pairs = [{"prompt": f"w{n} w7", "chosen": " w3 w4", "rejected": " w5 w6"} for n in range(8, 40)]
    models = llama(), llama()
    follows = (
        {"sync_ref_model": True, "ref_model_sync_steps": 2} if SHARDING in ("ddp", "zero2", "zero3") else {}
    )
    args = trl.DPOConfig(**settings, gradient_checkpointing=False, **follows)
    return trl.DPOTrainer(
        *models, args=args, train_dataset=datasets.Dataset.from_list(pairs), processing_class=tokenizer
    )


def with_lightning():
    import lightning.pytorch as lightning
    from torch.distributed.fsdp import fully_shard
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = with_lora(llama()).train()
            if MODEL == "reference":
                self.reference = copy.deepcopy(self.model).requires_grad_(False).eval()

        def configure_model(self):
            for root in self.children() if SHARDING == "fsdp2" else ():
                for each in (*(x for x in root.modules() if isinstance(x, LlamaDecoderLayer)), root):
                    fully_shard(each, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, index):
            outputs = self.model(**batch)
            loss = outputs.loss
            if MODEL == "reference":
                with torch.no_grad():
                    wanted = self.reference(**batch).logits
                loss = loss + (outputs.logits - wanted).square().mean()
            event(f"saw {self.current_epoch}.{index}: {loss.item()}", show=True)
            event(f"batch {self.current_epoch}.{index}")
            return loss

        def validation_step(self, batch):
            event(f"evaluating {self.global_step}")
            self.log("val_loss", self.model(**batch).loss, sync_dist=True, batch_size=2)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.02)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
            ]

    as_on_gpus.lightning()
    strategies, strategy = lightning.strategies, "ddp"
    if ZERO:
        config = zero_config() | {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
        strategy = strategies.DeepSpeedStrategy(config=config, process_group_backend="gloo")
    elif SHARDING == "fsdp1":
        strategy = strategies.FSDPStrategy(auto_wrap_policy={LlamaDecoderLayer}, state_dict_type=STATE)
    elif SHARDING == "fsdp2":
        strategy = strategies.ModelParallelStrategy(WORLD, 1, save_distributed_checkpoint=STATE == "sharded")
    every, count = OPTIONS.pop("every", None), OPTIONS.pop("rows", 12)
    settings = {"accelerator": "cpu", "devices": WORLD, "strategy": strategy, "default_root_dir": "out"}
    settings |= {"max_epochs": 2, "accumulate_grad_batches": 2, "enable_checkpointing": bool(every)}
    settings |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = [lightning.callbacks.ModelCheckpoint(every_n_train_steps=every)] if every else []
    model, loader = Model(), torch.utils.data.DataLoader
    trainer = lightning.Trainer(**settings | OPTIONS, callbacks=saving)
    trainer.fit(model, loader(rows(count * WORLD), 2, shuffle=True), loader(rows(12), 2))
    show_weights(model)


{"transformers": with_transformers, "lightning": with_lightning}[FRAMEWORK]()
