"""Times what an adapter adds to its framework's import. Usage: adapter_cost.py FOLDER_OF_THE_PATCH"""

import importlib
import sys
import time

sys.path.insert(0, sys.argv[1])
importlib.import_module("hyperpod_graceful_patch.rank.exceptions")  # A rank has loaded it before it adapts.
frameworks = importlib.import_module("hyperpod_graceful_patch.rank.frameworks")

for name in ("transformers.trainer", "lightning.pytorch.trainer.trainer"):
    module = importlib.import_module(name)
    began = time.perf_counter()
    frameworks.adapt(frameworks.FRAMEWORKS[name], module)
    print(f"  {name}: added to its import {(time.perf_counter() - began) * 1e3:.1f} ms")
