"""A Trainer script that knows nothing of us. Usage: with_transformers.py [JSON of TrainingArguments]"""

import atexit
import datetime
import json
import os
import signal
import sys
import time

import torch
import transformers
from events import event, show_weights
from transformers.trainer_utils import get_last_checkpoint

options = json.loads(sys.argv[1]) if sys.argv[1:] else {}
resume, calls = options.pop("resume", None), options.pop("calls", [{}])
pace, kind = options.pop("pace", 0), options.pop("kind", "plain")
model_seed, rows_seed, count = (
    options.pop("model_seed", 7),
    options.pop("rows_seed", 0),
    options.pop("rows", 48),
)
eval_rows = options.pop("eval_rows", 16)
if options.pop("new_folder", False):
    options["output_dir"] = f"runs/v{os.environ['MASTER_PORT']}/model"
    os.environ["TENSORBOARD_LOGGING_DIR"] = options["output_dir"]  # as ms-swift does
if options.pop("handler", False):
    signal.signal(signal.SIGTERM, lambda *_: event("own handler", show=True))
if timeout := options.pop("timeout", None):
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
if "deepspeed" in options:
    import deepspeed

    # On CPU ranks it would compile collectives of its own, where gloo's serve.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Progress(transformers.TrainerCallback):
    batches = 0

    def on_step_begin(self, args, state, control, **_):
        event(f"begin {state.global_step + 1}")
        time.sleep(pace)

    def on_substep_end(self, args, state, control, **_):
        event(f"substep {state.global_step + 1}")

    def on_step_end(self, args, state, control, **_):
        self.batches = 0
        event(f"step {state.global_step}", show=True)
        event(f"after step {state.global_step}")

    def on_prediction_step(self, args, state, control, **_):
        self.batches += 1
        event(f"evaluating {state.global_step} batch {self.batches}", show=True)
        time.sleep(pace)

    def on_evaluate(self, args, state, control, metrics, **_):
        event(f"evaluated {state.global_step} {metrics['eval_loss']}", show=True)

    def on_save(self, args, state, control, **_):
        event(f"on_save {state.global_step}", show=True)


class Observed:
    def _save_rng_state(self, output_dir):
        event(f"saving {self.state.global_step}")
        time.sleep(pace)
        super()._save_rng_state(output_dir)

    def _get_eval_sampler(self, dataset):
        if kind == "own sampler":
            return torch.utils.data.RandomSampler(dataset, num_samples=len(dataset))
        return super()._get_eval_sampler(dataset)

    def init_hf_repo(self, *_, **__):
        self.push_in_progress = None

    def _push_from_checkpoint(self, folder):
        event(f"pushed {os.path.basename(folder)}", show=True)


def sharded_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    folder = f"pretrained-{os.environ['RANK']}"
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(folder)
    sharding = transformers.distributed.DistributedConfig(fsdp_size=int(os.environ["WORLD_SIZE"]))
    return transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=sharding)


def make_trainer(**more):
    transformers.set_seed(model_seed)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)  # with dropout
    if kind == "fsdp":
        model = sharded_model()
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(rows_seed))
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens.tolist()]
    settings = {
        "output_dir": "out",
        "max_steps": 8,
        "save_strategy": "no",
        "learning_rate": float(os.environ.get("RATE", 0.01)),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "use_cpu": True,
        "gradient_accumulation_steps": 2,
        "disable_tqdm": True,
        "report_to": "none",
        "bf16": False,
        **({"ddp_backend": "gloo"} if os.environ.get("WORLD_SIZE", "1") != "1" else {}),
        **options,
        **more,
    }
    if kind != "trl":
        trainer = type("Trainer", (Observed, transformers.Trainer), {})
        args = transformers.TrainingArguments(**settings)
        return trainer(model, args, train_dataset=rows, eval_dataset=rows[:eval_rows], callbacks=[Progress()])

    import datasets
    import peft
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n:02}": n for n in range(32)}, "w00"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = [" ".join(f"w{n:02}" for n in row["input_ids"][:6]) + " " for row in rows]
    return trl.SFTTrainer(
        model=model,
        args=trl.SFTConfig(**settings, dataset_text_field="text", gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="w01", pad_token="w00", model_max_length=8
        ),
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        callbacks=[Progress()],
    )


atexit.register(event, "atexit ran", show=True)
try:
    for number, call in enumerate(calls):
        trainer = make_trainer(**call)
        event(f"call {number}", show=True)
        if resume == "search" and os.path.isdir("out"):
            event(f"found {get_last_checkpoint('out')}", show=True)
            trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
        else:
            trainer.train(resume_from_checkpoint=None if resume == "search" else resume)
    event("after train", show=True)
    event(f"best {trainer.state.best_model_checkpoint}", show=True)
    show_weights(trainer.model)
finally:
    event("finally ran", show=True)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
