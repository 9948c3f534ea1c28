"""A Trainer script with the features that its one argument names. See tests/support/random_scripts.py."""

import os

import mixed
import torch
import transformers
from mixed import WORLD, Network, Rows, digest, fact, moment, options, training_data


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def forward(self, number, x, return_loss=True):
        if self.training:
            seen.append(number.tolist())
        return {"loss": self.network(x)}


class Watch(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        moment(f"substep {state.global_step + 1}.{len(seen)}")

    def on_step_end(self, args, state, control, optimizer, **_):
        rate = optimizer.param_groups[0]["lr"]
        fact(f"step {state.global_step}", f"rows {seen}, rate {rate}, weights {digest(model)}")
        seen.clear()
        moment(f"step {state.global_step}")

    def on_prediction_step(self, args, state, control, **_):
        moment(f"evaluating {state.global_step}")

    def on_evaluate(self, args, state, control, metrics, **_):
        fact(f"evaluation {state.global_step}", metrics["eval_loss"])
        moment(f"evaluated {state.global_step}")

    def on_save(self, args, state, control, **_):
        moment(f"saved {state.global_step}")

    def on_epoch_end(self, args, state, control, **_):
        mixed.begin_epoch()
        moment(f"end of epoch at {state.global_step}")


class CountSteps(transformers.TrainerCallback):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        model.network.scale = 1 + self.steps / 10


class CountEpochs(transformers.TrainerCallback):
    def __init__(self):
        self.epochs = 0

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1
        model.network.dropout.p = min(0.5, self.epochs / 10)


class Freeze(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            model.network.body.requires_grad_(False)


class Late(transformers.TrainerCallback, mixed.Installer):
    def on_step_begin(self, args, state, control, **_):
        self.before_step(state.global_step, model.network, trainer.optimizer.optimizer)


class Ema(transformers.TrainerCallback):
    """It keeps a file in each checkpoint."""

    def __init__(self):
        self.average = mixed.Average(model.network)

    def on_train_begin(self, args, state, control, **_):
        if os.path.exists(path := f"{args.output_dir}/checkpoint-{state.global_step}/ema.pt"):
            self.average.model.load_state_dict(torch.load(path))

    def on_step_end(self, args, state, control, **_):
        self.average.update(model.network)

    def on_save(self, args, state, control, **_):
        if args.should_save:
            torch.save(
                self.average.model.state_dict(), f"{args.output_dir}/checkpoint-{state.global_step}/ema.pt"
            )

    def on_train_end(self, args, state, control, **_):
        fact("the end of the average", digest(self.average.model))


class Snapshots(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, **_):
        mixed.snapshot(model.network, int(state.epoch))


class Rebuild(transformers.TrainerCallback):
    has_switched = False

    def on_epoch_begin(self, args, state, control, **_):
        if options["rebuild"] == "each_epoch":
            self.use(torch.optim.AdamW(model.parameters(), 0.05 / (1 + int(state.epoch))))

    def on_step_begin(self, args, state, control, **_):
        if options["rebuild"] == "flag" and state.global_step >= 2 and not self.has_switched:
            self.has_switched = True
            self.use(torch.optim.SGD(model.parameters(), 0.02))

    def on_step_end(self, args, state, control, **_):
        if options["rebuild"] == "at_end" and state.global_step == 2:
            self.use(
                torch.optim.AdamW(
                    [{"params": each.parameters()} for each in (model.network.head, model.network.body)], 0.02
                )
            )

    @staticmethod
    def use(optimizer):
        trainer.optimizer = trainer.callback_handler.optimizer = trainer.accelerator.prepare(optimizer)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)


class Clock(transformers.TrainerCallback, mixed.TimeLimit):
    def on_train_begin(self, *_, **__):
        self.begin()

    def on_step_end(self, *_, **__):
        self.check()


def arguments():
    given = {"num_train_epochs": options.get("epochs", 2), "max_steps": options.get("max_steps", -1)}
    if options.get("stream", "sized") != "sized" or "own_skip" in options:
        given["max_steps"] = options.get("max_steps", 9)
    for name, every in (("eval", options.get("evaluate")), ("save", options.get("save"))):
        given[f"{name}_strategy"] = "steps" if isinstance(every, int) else every or "no"
        if isinstance(every, int):
            given[f"{name}_steps"] = every
    if "evaluate" in options:
        given["metric_for_best_model"] = "eval_loss"
        given["eval_on_start"] = options.get("evaluate_first", False)
        given["load_best_model_at_end"] = (
            options.get("best", False) and options.get("save") == options["evaluate"]
        )
    if "evaluate" in options or options.get("schedule") != "reduce_lr_on_plateau":
        given["lr_scheduler_type"] = options.get("schedule", "linear")
    if given.get("lr_scheduler_type") == "reduce_lr_on_plateau":
        given["lr_scheduler_kwargs"] = {"patience": 0, "threshold": 0.5, "factor": 0.5}
    return transformers.TrainingArguments(
        "out",
        learning_rate=0.05,
        per_device_train_batch_size=options.get("batch", 2),
        gradient_accumulation_steps=options.get("accumulate", 1),
        dataloader_drop_last=options.get("drop_last", False),
        dataloader_num_workers=options.get("workers", 0),
        dataloader_persistent_workers="persistent" in options and "workers" in options,
        ignore_data_skip="own_skip" in options,
        per_device_eval_batch_size=2,
        save_total_limit=options.get("keep"),
        logging_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **({"ddp_backend": "gloo", "ddp_find_unused_parameters": mixed.FINDS_UNUSED} if WORLD > 1 else {}),
        **given,
    )


transformers.set_seed(7)
model, seen = Model(), []
optional = {"count_steps": CountSteps, "count_epochs": CountEpochs, "freeze": Freeze}
optional |= {"late": Late, "ema": Ema, "snapshots": Snapshots, "rebuild": Rebuild, "clock": Clock}
callbacks = [Watch(), *(make() for name, make in optional.items() if name in options)]
if "patience" in options and "evaluate" in options:
    callbacks.append(transformers.EarlyStoppingCallback(options["patience"], early_stopping_threshold=10))
args, data, collator = arguments(), training_data(), mixed.Collator() if "collator" in options else None
last = (
    transformers.trainer_utils.get_last_checkpoint("out") if mixed.RESUMES and os.path.isdir("out") else None
)
if last:
    os.write(1, b"the script resumes\n")
    if "own_skip" in options and "careful" in options:
        data.start = (
            int(last.rpartition("-")[2]) * args.train_batch_size * args.gradient_accumulation_steps * WORLD
        )
trainer = transformers.Trainer(model, args, collator, data, Rows(8), callbacks=callbacks)
result = trainer.train(last)
if "snapshots" in options:
    mixed.show_snapshots()
fact("the end", f"step {result.global_step}, weights {digest(model)}")
fact(
    "the best",
    os.path.basename(trainer.state.best_model_checkpoint or "")
    if trainer.args.load_best_model_at_end
    else "",
)
fact(
    "the logged losses",
    [(each["step"], each["loss"]) for each in trainer.state.log_history if "loss" in each],
)
fact("the training loss", f"{result.training_loss:.4g}")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
