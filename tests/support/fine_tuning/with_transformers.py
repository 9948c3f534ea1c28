"""Fine-tunes a language model with Trainer, and knows nothing of us. Usage: with_transformers.py MODEL"""

import corpus
import torch
import transformers


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        corpus.show(f"step {state.global_step}")

    def on_evaluate(self, args, state, control, metrics, **_):
        corpus.show(f"evaluated {state.global_step} {metrics['eval_loss']}")


args = transformers.TrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    warmup_steps=2,
    eval_strategy="epoch",
    save_strategy="no",
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to="none",
)
trainer = transformers.Trainer(
    corpus.pretrained(),
    args,
    data_collator=corpus.collate,
    train_dataset=corpus.training,
    eval_dataset=corpus.validation,
    callbacks=[Progress()],
)
trainer.train()
corpus.show_weights(trainer.model)
torch.distributed.destroy_process_group()
