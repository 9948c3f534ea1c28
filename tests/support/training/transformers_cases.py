"""Scripts that each show one way in which a resume can go wrong. Usage: transformers_cases.py NAME [JSON]

None knows of us. Each prints, after "saw", all that must be the same in a resumed run.
"""

import copy
import datetime
import json
import os
import random
import resource
import sys
import time

import numpy
import torch
import transformers
from events import event, show_weights
from transformers import Trainer, TrainerCallback

OPTIONS = json.loads(sys.argv[2]) if sys.argv[2:] else {}


def gpt():
    transformers.set_seed(3)
    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=8, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def rows(count, seed=0):
    tokens = torch.randint(64, (count, 5), generator=torch.Generator().manual_seed(seed)).tolist()
    return [{"input_ids": [n % 64, *row], "labels": [n % 64, *row]} for n, row in enumerate(tokens)]


def settings(**more):
    several = {"ddp_backend": "gloo"} if os.environ["WORLD_SIZE"] != "1" else {}
    common = {"output_dir": "out", "learning_rate": 0.02, "use_cpu": True, "disable_tqdm": True}
    common |= {"per_device_train_batch_size": 2, "report_to": "none", "save_strategy": "no", "max_steps": 8}
    return {**common, **several, **more, **OPTIONS}


def arguments(**more):
    return transformers.TrainingArguments(**settings(**more))


class Show(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        def show(module, _, inputs):
            if module.training and "input_ids" in inputs:
                event(f"saw rows {inputs['input_ids'][:, 0].tolist()}", show=True)

        model.register_forward_pre_hook(show, with_kwargs=True)

    def on_step_end(self, args, state, control, optimizer, **_):
        rates = [group["lr"] for group in optimizer.param_groups]
        event(f"saw step {state.global_step} of epoch {state.epoch:.3f} at {rates}", show=True)
        event(f"step {state.global_step}", show=True)

    def on_epoch_end(self, args, state, control, **_):
        event(f"saw an epoch end at {state.global_step}", show=True)

    def on_prediction_step(self, args, state, control, **_):
        event(f"evaluating {state.global_step}")

    def on_log(self, args, state, control, logs, **_):
        losses = {name: round(value, 4) for name, value in logs.items() if name.endswith("loss")}
        event(f"saw {losses}", show=True)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, shuffled=False):
        self.count, self.shuffled = count, shuffled

    def __iter__(self):
        found = rows(self.count, int(os.environ.get("DATA", "0")))
        if self.shuffled:
            random.shuffle(found)
        return iter(found)


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = gpt()

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}


def plain():
    count = int(os.environ.get("ROWS", "20"))
    return Trainer(gpt(), arguments(), train_dataset=rows(count), eval_dataset=rows(32, 5))


def stream():
    return Trainer(gpt(), arguments(max_steps=16), train_dataset=Stream(10))


def shuffled_stream():
    return Trainer(gpt(), arguments(max_steps=10), train_dataset=Stream(13, shuffled=True))


def short_step():
    args = arguments(max_steps=-1, num_train_epochs=3, gradient_accumulation_steps=4, logging_steps=5)
    return Trainer(gpt(), args, train_dataset=rows(20))


def random_collator():
    def mask(features):
        ids = torch.tensor([row["input_ids"] for row in features])
        return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.3, 1)}

    return Trainer(gpt(), arguments(), train_dataset=rows(12), data_collator=mask)


def epoch_cut_short():
    class Cut(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 3

    args = arguments(max_steps=-1, num_train_epochs=2)
    return Trainer(gpt(), args, train_dataset=rows(10), callbacks=[Cut()])


def early_stopping():
    args = arguments(
        max_steps=40,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        learning_rate=0.1,
        eval_on_start=True,
    )
    stop = transformers.EarlyStoppingCallback(3)
    return Trainer(gpt(), args, train_dataset=rows(8), eval_dataset=rows(16, 5), callbacks=[stop])


def unfreezing():
    """A layer joins the optimizer later, and the rate is cut by hand at each epoch."""
    model = gpt()
    late = model.transformer.h[0].mlp.requires_grad_(False)

    class Unfreeze(TrainerCallback):
        def on_epoch_begin(self, args, state, control, optimizer, **_):
            optimizer.param_groups[0]["weight_decay"] += 0.1

        def on_step_end(self, args, state, control, optimizer, **_):
            if state.global_step == 2:
                optimizer.param_groups[0]["params"] += late.requires_grad_(True).parameters()

    return Trainer(model, arguments(), train_dataset=rows(10), callbacks=[Unfreeze()])


def averaging():
    """A moving average of the weights is swapped in for each evaluation, and is the result."""

    class Average:
        def __init__(self, model):
            self.model, self.count = model, 0
            self.shadow = {name: each.detach().clone() for name, each in model.named_parameters()}

        def update(self):
            self.count += 1
            for name, each in self.model.named_parameters():
                self.shadow[name].data.lerp_(each.data, 1 / self.count)

        def swap(self):
            for name, each in self.model.named_parameters():
                each.data, self.shadow[name] = self.shadow[name], each.data

    class Averaging(Trainer):
        def training_step(self, *args, **kwargs):
            self.average.update()
            return super().training_step(*args, **kwargs)

        def evaluate(self, *args, **kwargs):
            self.average.swap()
            metrics = super().evaluate(*args, **kwargs)
            self.average.swap()
            return metrics

    args = arguments(eval_strategy="steps", eval_steps=4)
    trainer = Averaging(gpt(), args, train_dataset=rows(20), eval_dataset=rows(32, 5))
    trainer.average = Average(trainer.model)
    return trainer


def teacher():
    """A copy of the first weights follows the model, and its outputs are buffered for three steps."""

    class Follow(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            trainer.teacher = copy.deepcopy(model).eval().requires_grad_(False)

        def on_step_end(self, args, state, control, model, **_):
            for slow, fast in zip(trainer.teacher.parameters(), model.parameters(), strict=True):
                slow.data.mul_(0.7).add_(fast.data, alpha=0.3)

    class Distilling(Trainer):
        buffered = None

        def compute_loss(self, model, inputs, **_):
            if self.state.global_step % 3 == 0:
                self.buffered = [{"logits": self.teacher(**inputs).logits}]
            outputs = model(**inputs)
            return outputs.loss + (outputs.logits - self.buffered[0]["logits"]).square().mean()

    trainer = Distilling(gpt(), arguments(), train_dataset=rows(20), callbacks=[Follow()])
    return trainer


def tied_weights():
    return Trainer(Wrapper(), arguments(), train_dataset=rows(20))


def renamed_weights():
    class Scorer(Wrapper):
        def state_dict(self, *args, **kwargs):
            return {name: each.clone() for name, each in self.inner.state_dict().items()}

    return Trainer(Scorer(), arguments(), train_dataset=rows(20))


def bf16():
    return Trainer(gpt().bfloat16(), arguments(), train_dataset=rows(20))


def own_loader():
    class Own(Trainer):
        def get_train_dataloader(self):
            collate = transformers.default_data_collator
            return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True, collate_fn=collate)

    return Own(gpt(), arguments(), train_dataset=rows(10))


def own_sampler():
    class Shuffled(torch.utils.data.Sampler):
        def __init__(self):
            self.generator, self.passes = torch.Generator().manual_seed(1), 0

        def __len__(self):
            return 10

        def __iter__(self):
            self.passes += 1
            yield from torch.randperm(10, generator=self.generator).roll(self.passes).tolist()

    class Own(Trainer):
        def _get_train_sampler(self, *_):
            return Shuffled()

    return Own(gpt(), arguments(max_steps=12), train_dataset=rows(10))


def counted_rows():
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            event(f"loaded {index}", show=True)
            return rows(20)[index]

    return Trainer(gpt(), arguments(), train_dataset=Rows())


def other_device():
    """A generator on the CPU stands in for that of Intel's GPUs."""
    generator, model = torch.Generator().manual_seed(1), gpt()
    torch.xpu.is_initialized = lambda: True
    torch.xpu.get_rng_state, torch.xpu.set_rng_state = generator.get_state, generator.set_state
    model.transformer.ln_f.register_forward_hook(lambda _, __, x: x * torch.rand(8, generator=generator))
    return Trainer(model, arguments(), train_dataset=rows(20))


def seeded_masks():
    collator = transformers.DataCollatorForLanguageModeling(_tokenizer(), mlm_probability=0.6, seed=5)
    data = [{"input_ids": row["input_ids"]} for row in rows(12)]
    return Trainer(gpt(), arguments(), train_dataset=data, data_collator=collator)


def slow_stream():
    """Rank 0 reads for all, and takes longer to reach its place again than a collective would wait."""
    store, rank, world = next(torch.distributed.rendezvous("env://"))  # which may take longer than that
    torch.distributed.init_process_group("gloo", None, datetime.timedelta(seconds=5), world, rank, store)

    class Slow(Stream):
        def __iter__(self):
            return (time.sleep(0.25) or row for row in super().__iter__())

    return Trainer(gpt(), arguments(max_steps=9), train_dataset=Slow(100))


def large_tables():
    """Each step changes one value of a large buffer, of a frozen weight and of a callback's tensor."""
    model = Wrapper()
    model.register_buffer("counts", torch.zeros(300_000), persistent=False)
    model.frozen = torch.nn.Parameter(torch.zeros(600, 500), requires_grad=False)

    class Count(TrainerCallback):
        def __init__(self):
            self.counts = torch.zeros(300_000)

        def on_step_end(self, args, state, control, **_):
            for table in (model.counts, model.frozen.data.view(-1), self.counts):
                table[150_001 + 7 * state.global_step] += 1
                event(f"saw a sum of {table.sum()}", show=True)

    return Trainer(model, arguments(), train_dataset=rows(20), callbacks=[Count()])


def mapped_array():
    class Look(TrainerCallback):
        def __init__(self):
            self.array = numpy.memmap("array", "float32", "r")
            self.tensor = torch.from_file("array", size=self.array.size)

        def on_train_end(self, *_, **__):
            event(f"memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}", show=True)

    return Trainer(gpt(), arguments(), train_dataset=rows(20), callbacks=[Look()])


def wide():
    """Its checkpoint has 20 MB, and it saves its model in the end."""

    class Publishing(Trainer):
        def train(self, **kwargs):
            super().train(**kwargs)
            self.save_model("out/final")

    config = transformers.GPT2Config(vocab_size=6000, n_positions=16, n_embd=192, n_layer=1, n_head=1)
    return Publishing(transformers.GPT2LMHeadModel(config), arguments(), train_dataset=rows(20))


def own_loop():
    class Own(Trainer):
        def _inner_training_loop(self, **_):
            optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
            for step, batch in enumerate(self.get_train_dataloader(), 1):
                self.model(**batch).loss.backward()
                optimizer.step()
                event(f"step {step}", show=True)

    return Own(gpt(), arguments(), train_dataset=rows(40))


def adalora():
    import peft

    steps = {"tinit": 1, "tfinal": 2, "deltaT": 1, "total_step": 8}
    config = peft.AdaLoraConfig(init_r=4, target_r=2, target_modules=["c_attn", "c_fc"], **steps)
    model = peft.get_peft_model(gpt(), config)

    class Allocate(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            model.base_model.update_and_allocate(state.global_step)

    return Trainer(model, arguments(), train_dataset=rows(20), callbacks=[Allocate()])


def two_adapters():
    import peft

    model = peft.get_peft_model(gpt(), peft.LoraConfig(r=2, target_modules=["c_attn"]), "first")
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["c_fc"]))
    model.base_model.set_adapter(["first", "second"])
    return Trainer(model, arguments(), train_dataset=rows(20))


def lora_with_norms():
    import peft

    model = peft.get_peft_model(gpt(), peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= ".ln_" in name
    return Trainer(model, arguments(), train_dataset=rows(20))


def lora_with_a_new_pooler():
    """The script sets no seed, so a layer that the pretrained model lacks differs at each start."""
    trainer = lora_with_norms()
    if os.path.exists("out") and os.listdir("out"):
        trainer.model.base_model.model.transformer.wpe.weight.data.normal_()
    return trainer


def _tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="w0", pad_token="w0", mask_token="w2"
    )


def dpo():
    import datasets
    import trl

    pairs = [{"prompt": f"w{n} w7", "chosen": " w3 w4", "rejected": " w5 w6"} for n in range(8, 28)]
    more = {"sync_ref_model": True, "ref_model_sync_steps": 2, "logging_steps": 1}
    args = trl.DPOConfig(**settings(bf16=False, gradient_checkpointing=False, **more))
    data = datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(gpt(), gpt(), args=args, train_dataset=data, processing_class=_tokenizer())


def grpo():
    import datasets
    import trl

    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    more = {"num_generations": 2, "num_iterations": 3, "max_completion_length": 4, "logging_steps": 1}
    args = trl.GRPOConfig(**settings(bf16=False, gradient_checkpointing=False, **more))
    data = datasets.Dataset.from_list([{"prompt": f"w{n} w7"} for n in range(8, 28)])
    return trl.GRPOTrainer(gpt(), reward, args=args, train_dataset=data, processing_class=_tokenizer())


trainer = globals()[sys.argv[1]]()
trainer.add_callback(Show())
trainer.train(resume_from_checkpoint=os.environ.get("RESUME"))
event(f"saw the best model in {os.path.basename(trainer.state.best_model_checkpoint or '')}", show=True)
show_weights(trainer.model.float())
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
