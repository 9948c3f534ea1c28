"""The total that a pod reports of the time that its saves took."""

from hyperpod_graceful_patch.core.attempt import Attempt
from hyperpod_graceful_patch.core.report import attempt_report
from hyperpod_graceful_patch.core.worker import Worker
from hyperpod_graceful_patch.protocol.rank_link import Saved
from hyperpod_graceful_patch.protocol.records import Checkpoint
from hyperpod_graceful_patch.supervisor.saves import Saves


def test_each_checkpoint_counts_once_however_many_ranks_tell_of_it_and_however_few_are_listed():
    attempt = Attempt()
    saves = Saves(None, attempt.progress, None)
    for step in range(20):
        for rank in range(4):
            saves.on_saved(Worker(rank, rank), Saved(Checkpoint(step, f"/fsx/{step}", 1.5)))
    report = attempt_report(attempt, "pod")
    assert (report.saving_seconds, len(report.checkpoints)) == (30, 5)
