"""Sets Lightning's progress counters so that a resumed run repeats no batch and skips no validation.

An epoch's last hooks need that epoch's metrics, which no checkpoint holds. If they run without a
validation before them, EarlyStopping raises, and does so again at every later start.
"""

import contextlib
from collections.abc import Iterator
from typing import Any


def repair(fit_loop: Any) -> None:
    """Follows the loading of a checkpoint, wherever in the loop that was saved."""
    epochs, batches = fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress
    if epochs.current.processed == epochs.current.ready:
        # It is from an epoch's end. With max_steps, Lightning would run that epoch's last hooks again.
        for counters in (epochs.current, epochs.total):
            counters.completed = counters.processed
        fit_loop._restarting = fit_loop.epoch_loop.restarting = False
        return
    # Of a checkpoint from on_train_batch_end, Lightning before 2.5 would run the batch again, and
    # since then it would skip the validation that follows.
    in_batch_end = batches.current.completed < batches.current.processed
    repeats = not hasattr(fit_loop.epoch_loop, "restarted_on_train_batch_end")
    if in_batch_end and (batches.is_last_batch or repeats):
        batches.increment_completed()
        _rewind(fit_loop.epoch_loop.val_loop.batch_progress)


@contextlib.contextmanager
def validation_rewound(fit_loop: Any) -> Iterator[None]:
    """A checkpoint that is saved in here has its validation run again in full."""
    progress = fit_loop.epoch_loop.val_loop.batch_progress
    before = progress.state_dict()
    _rewind(progress)
    try:
        yield
    finally:
        progress.load_state_dict(before)


def _rewind(progress: Any) -> None:
    """Makes it look as if the validation's first batch had just started."""
    total = progress.total
    total.processed = total.completed
    total.ready = total.started = total.completed + 1
    progress.reset_on_run()
