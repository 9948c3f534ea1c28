import pytest

from hyperpod_graceful.rehearsal.termination import Termination
from hyperpod_graceful.rehearsal.verdicts import Restart, steps_lost, summary
from hyperpod_graceful_patch.protocol.records import AttemptReport, Checkpoint, OutcomeRecord


def ended(outcome="interrupted", state="running", resumed=None, **fields):
    report = AttemptReport("key", 1, 1, 0, 0.0, resumed_step=resumed)
    return Termination(state, 143, 1.0, OutcomeRecord(outcome, **fields), report)


def restarted(*words, took_step=True, others_stayed=True, **fields):
    return Restart(ended(*words, **fields), took_step, others_stayed)


SAVED = ended(checkpoint=Checkpoint(39, "/out/checkpoint-39", 0.5))


@pytest.mark.parametrize(
    ("first", "restart", "lost", "reason"),
    [
        (SAVED, restarted(resumed=39), 0, "resumed from step 39"),
        (SAVED, restarted("completed", "completed", resumed=39), 0, "resumed from step 39"),
        (
            SAVED,
            restarted("completed", "completed", resumed=39, took_step=False),
            None,
            "without taking a step",
        ),
        (SAVED, restarted(resumed=30), 9, "resumed from step 30"),
        (SAVED, restarted(), 39, "did not resume"),
        (SAVED, restarted(resumed=50), None, "resumed from step 50"),
        (
            SAVED,
            restarted("failed", "faulted", resumed=39, detail="rank 1 raised X"),
            None,
            "rank 1 raised X",
        ),
        (SAVED, restarted(resumed=39, others_stayed=False), None, "not evicted has exited too"),
        (
            SAVED,
            Restart(Termination(None, 2, 0.0, None), False),
            None,
            "did not go well: the command exited with 2",
        ),
        (ended(handled=False), None, None, "nothing was saved"),
        (ended(handled=True), None, None, "only with --checkpoint auto"),
        (ended("timed-out"), None, None, "did not end cleanly"),
        (ended("completed", "completed"), None, None, "ended before"),
    ],
)
def test_steps_are_counted_only_when_both_starts_show_them(first, restart, lost, reason):
    count, why = steps_lost(first, restart)
    assert count == lost
    assert reason in why


def test_no_timeout_is_suggested_from_a_drain_that_saved_nothing():
    assert summary(ended(detail="nothing was saved: the disk is full"))[3:] == [
        "NOTHING WAS SAVED: the disk is full"
    ]
    assert summary(SAVED)[3] == "saved: step 39, in /out/checkpoint-39"


def test_no_timeout_is_suggested_from_a_job_that_had_ended():
    assert "would fit" in summary(SAVED)[-1]
    assert not any("would fit" in line for line in summary(ended("completed", "completed")))
