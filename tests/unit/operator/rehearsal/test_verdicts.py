import pytest

from hyperpod_graceful.cli.rehearse import steps_lost, summary
from hyperpod_graceful.rehearsal.local_job import Result
from hyperpod_graceful_patch.protocol import AttemptReport, Checkpoint, OutcomeRecord


def ended(outcome="interrupted", state="running", resumed=None, **fields):
    report = AttemptReport("key", 1, 1, 0, 0.0, resumed_step=resumed)
    return Result(state, 143, 1.0, OutcomeRecord(outcome, report=report, **fields))


SAVED = ended(checkpoint=Checkpoint(39, "/out/checkpoint-39", 0.5))


@pytest.mark.parametrize(
    ("first", "second", "lost", "reason"),
    [
        (SAVED, ended(resumed=39), 0, "resumed from step 39"),
        (SAVED, ended("completed", "completed", resumed=39), 0, "resumed from step 39"),
        (SAVED, ended(resumed=30), 9, "resumed from step 30"),
        (SAVED, ended(), 39, "did not resume"),
        (SAVED, ended(resumed=50), None, "resumed from step 50"),
        (SAVED, ended("failed", "faulted", resumed=39), None, "did not go well"),
        (SAVED, Result(None, 2, 0.0, None), None, "did not go well"),
        (ended(handled=False), None, None, "nothing was saved"),
        (ended(handled=True), None, None, "only for Transformers and Lightning"),
        (ended("timed-out"), None, None, "did not end cleanly"),
        (ended("completed", "completed"), None, None, "ended before"),
    ],
)
def test_steps_are_counted_only_when_both_starts_show_them(first, second, lost, reason):
    count, why = steps_lost(first, second)
    assert count == lost
    assert reason in why


def test_no_timeout_is_suggested_from_a_drain_that_saved_nothing():
    assert summary(ended(detail="nothing was saved: the disk is full"))[3:] == [
        "NOTHING WAS SAVED: the disk is full"
    ]
    assert summary(SAVED)[3] == "saved: step 39, in /out/checkpoint-39"
