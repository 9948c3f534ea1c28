"""Runs an unchanged script, with an event at each update. Usage: watched.py SCRIPT ARGUMENT...

Updates are counted from this start. PACE is the seconds that each takes. WITHOUT_US hides our module,
as in a job that is not enabled.
"""

import hashlib
import itertools
import os
import runpy
import sys
import time

from events import event
from torch.optim.optimizer import register_optimizer_step_post_hook

updates = itertools.count(1)


def after_update(optimizer, *_):
    rates = [group["lr"] for group in optimizer.param_groups]
    if not any(rates):  # torch.distributed.checkpoint takes such a step to create the optimizer's state.
        return
    found = [each.detach() for group in optimizer.param_groups for each in group["params"]]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]
    digest = hashlib.sha256(b"".join(each.cpu().numpy().tobytes() for each in whole)).hexdigest()
    event(f"weights {digest} {sum(each.double().abs().sum().item() for each in whole)}", show=True)
    event(f"update {next(updates)}")
    time.sleep(float(os.environ.get("PACE", 0)))


register_optimizer_step_post_hook(after_update)
if "WITHOUT_US" in os.environ:
    sys.modules["hyperpod_graceful_rank"] = None
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
