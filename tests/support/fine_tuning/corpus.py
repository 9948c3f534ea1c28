"""What the two scripts here share: the pretrained model, its batches and their output."""

import hashlib
import os
import sys
import time

import torch
import transformers
from texts import questions

tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.pad_token = tokenizer.eos_token
rows = [dict(tokenizer(f"{question} {answer}")) for question, answer, _ in questions(44)]
training, validation = rows[:36], rows[36:]
collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def pretrained():
    """In training mode, so with dropout."""
    return transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()


def show(line):
    """Every rank then waits for as long as the test has a file that is named after the line."""
    if (os.environ.get("RANK") or os.environ["SLURM_PROCID"]) == "0":
        os.write(1, f"{line}\n".encode())
    while os.path.exists(f"hold {line}"):
        time.sleep(0.01)


def show_weights(model):
    digest = hashlib.sha256()
    for each in model.parameters():
        digest.update(each.detach().numpy())
    show(f"weights {digest.hexdigest()}")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
