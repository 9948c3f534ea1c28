"""How long before its time limit a step must begin to drain."""

import itertools
from collections.abc import Sequence

from ...protocol.records import Checkpoint

_SPARE_SECONDS = 10.0  # For the ranks to exit and the job to be requeued.
_RECENT = 5


def margin(checkpoints: Sequence[Checkpoint], limit: float, drain_timeout: float) -> float:
    """`checkpoints` are those of this training, oldest first. `limit` is the job's whole time."""
    if not checkpoints:
        return min(drain_timeout, limit / 4)
    recent = checkpoints[-_RECENT:]
    steps = [
        later.seconds_of_work_saved / (later.step - earlier.step)
        for earlier, later in itertools.pairwise(recent)
        if later.step > earlier.step
    ]
    step = steps[-1] if steps else recent[0].seconds_of_work_saved / max(recent[0].step, 1)
    return min(max(each.seconds for each in recent) + step + _SPARE_SECONDS, limit / 2)
