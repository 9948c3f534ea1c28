"""Times what an adapter adds to its framework's import. Usage: adapter_cost.py FOLDER_OF_THE_PATCH"""

import importlib
import sys
import time

sys.path.insert(0, sys.argv[1])
importlib.import_module("hyperpod_graceful_patch.protocol")  # a rank has loaded these before it adapts
importlib.import_module("hyperpod_graceful_patch.codec")

for name in ("transformers.trainer", "lightning.pytorch.trainer.trainer"):
    module = importlib.import_module(name)
    began = time.perf_counter()
    importlib.import_module("hyperpod_graceful_patch.rank.frameworks").adapt(name, module)
    print(f"  {name}: added to its import {(time.perf_counter() - began) * 1e3:.1f} ms")
