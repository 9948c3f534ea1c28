"""Prints which frameworks were adapted as they were imported, and each listed name that is missing."""

import importlib
import importlib.util
import json

from hyperpod_graceful_patch.rank import frameworks
from hyperpod_graceful_patch.rank.rescue import internals as rescue

adapted = {}
for name in frameworks.FRAMEWORKS:
    if importlib.util.find_spec(name.partition(".")[0]):
        trainer = importlib.import_module(name).Trainer
        entry = trainer.train if hasattr(trainer, "train") else trainer._run
        adapted[name] = "hyperpod_graceful_patch" in entry.__code__.co_filename


def of(module):
    return importlib.import_module(f"{frameworks.__name__}.{module}")


libraries = [
    of("transformers.internals").TRANSFORMERS,
    of("transformers.accelerate_internals").ACCELERATE,
    *map(of("lightning.internals").of, ("lightning.pytorch", "pytorch_lightning")),
    of("torch_internals").TORCH,
    of("torch_internals").FSDP,
    rescue.TORCH,
    rescue.FSDP,
    of("deepspeed_internals").DEEPSPEED,
]
installed = [each for each in libraries if importlib.util.find_spec(each.package)]
print(
    "\n"
    + json.dumps({"adapted": adapted, "missing": [name for each in installed for name in each.missing()]})
)
