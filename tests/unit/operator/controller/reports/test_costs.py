"""The time that attempts lose and spend saving, from the pods' reports to what `status` prints."""

from dataclasses import replace

import pytest

from hyperpod_graceful.cli import job_data, job_text
from hyperpod_graceful.controller.reports import incidents, writer
from hyperpod_graceful.controller.reports.update import Observation, updated
from hyperpod_graceful.model.reports import Attempt, Costs, Report, read_report, report_body
from hyperpod_graceful.model.settings import Setting
from hyperpod_graceful.status.records import JobRecords
from hyperpod_graceful_patch.protocol.records import AttemptReport, Checkpoint, Incident, PodReport
from tests.support.operator_harness import JOB, POD

BLANK = Report("team", "job", "job-uid", 0)
PODS = [replace(POD, holds_gpus=8)] * 3  # The third is a spare.
PERIODIC = Checkpoint(40, "/fsx/checkpoint-40", 5, at=1600)
DRAIN = Checkpoint(90, "/fsx/checkpoint-90", 5, at=2790, reason="drain")
STARTED = AttemptReport("0/2", 0, 2, 0, began=1000, fresh_loops=("loop",))
SAVED = replace(STARTED, checkpoints=(PERIODIC,), saving_seconds=45)
FAILED = replace(SAVED, ended=2800, outcome="failed")


def seen(now, *attempts, **fields):
    return Observation(
        JOB, now, pods=PODS, pod_reports=[PodReport("running", (x,)) for x in attempts], **fields
    )


def fold(*observations, report=BLANK):
    for observation in observations:
        report = read_report(report_body(updated(report, observation)))
    return report


def timed(step):
    return Checkpoint(step, f"/fsx/checkpoint-{step}", 1, at=1600 + step, reason="timer")


@pytest.mark.parametrize(
    ("changes", "lost"),
    [
        ({}, 1200),
        ({"outcome": "timed-out", "preempted": True}, 1200),
        ({"checkpoints": ()}, 1800),
        ({"checkpoints": (), "fresh_loops": (), "resumed_step": 0}, 1800),
        ({"outcome": "completed"}, 0),
        ({"outcome": "interrupted", "checkpoints": (PERIODIC, DRAIN)}, 0),
        ({"checkpoints": (), "fresh_loops": ()}, None),
        ({"outcome": None, "ended": None}, None),
    ],
)
def test_an_attempt_loses_the_time_since_its_last_whole_checkpoint_once(changes, lost):
    attempt = replace(FAILED, **changes)
    report = fold(seen(2805, attempt, attempt), seen(2810, attempt))
    assert report.attempts[0].lost_seconds == lost
    assert report.costs == Costs(lost or 0, 16 * (lost or 0), 45, 16 * 45)


def test_a_vanished_node_loses_the_time_until_it_was_last_heard_and_not_the_wait_for_another():
    successor = replace(STARTED, key="1/2", began=9000)
    report = fold(
        seen(1700, SAVED), seen(2000, SAVED), seen(5000), seen(9005, successor), seen(9010, successor)
    )
    assert [(each.outcome, each.lost_seconds) for each in report.attempts] == [("unknown", 400), (None, None)]
    assert report.costs.lost_gpu_seconds == 16 * 400


def test_a_record_that_comes_late_corrects_the_sum():
    successor = replace(STARTED, key="1/2", began=9000)
    drained = replace(FAILED, outcome="interrupted", checkpoints=(DRAIN,))
    assert fold(seen(2000, SAVED), seen(9005, successor), seen(9010, drained)).costs.lost_seconds == 0


def test_the_sums_outlast_the_attempts_that_are_dropped():
    attempts = [
        replace(STARTED, key=f"{n}/2", began=100 * n, ended=100 * n + 10, outcome="failed")
        for n in range(1, 31)
    ]
    report = fold(*(seen(each.ended, each) for each in attempts))
    assert (len(report.attempts), report.costs.lost_seconds) == (20, 300)


def test_a_released_reports_attempt_is_not_taken_to_have_saved_nothing():
    released = replace(BLANK, attempts=(Attempt(1, "0/2", 2, 1000, 2800, "failed", resumed_step=7),))
    assert fold(seen(3000), report=released).attempts[0].lost_seconds is None


def test_hearing_that_an_attempt_goes_on_is_no_reason_to_write():
    stored = fold(seen(1700, SAVED))
    later = fold(seen(1705, SAVED), report=stored)
    assert (later.attempts[0].last_seen, writer.is_due(stored, later, 5, 2)) == (1705, False)


def test_timed_saves_push_nothing_out_of_the_report():
    views = [replace(SAVED, checkpoints=(timed(step), timed(step + 1))) for step in range(41, 80)]
    report = fold(seen(1601, SAVED), *(seen(1700, view) for view in views))
    assert (report.checkpoints, report.dropped.checkpoints) == ((PERIODIC, timed(80)), 0)


@pytest.mark.parametrize(
    ("kind", "reason"), [("timed-save-failed", "TimedSaveFailed"), ("rank-lost", "RankLost")]
)
def test_timed_saves_that_keep_failing_and_a_loss_that_each_pod_tells_of_give_one_event(kind, reason):
    failures = tuple(Incident(kind, f"in the words of {number}") for number in range(5))
    first = fold(seen(1700, replace(SAVED, incidents=failures[:1])))
    later = fold(seen(1800, replace(SAVED, incidents=failures)), report=first)
    assert [incidents.event_reason(each) for _, each in incidents.added(BLANK, first)] == [reason]
    assert list(incidents.added(first, later)) == []


@pytest.mark.parametrize(
    ("ended", "timer", "suggested"), [(2800, "off", True), (2800, "600s", False), (1660, "off", False)]
)
def test_status_shows_the_loss_and_suggests_a_timer_where_much_was_lost_without_one(ended, timer, suggested):
    settings = (Setting("checkpoint-every", timer, "job"),)
    report = fold(seen(2805, replace(FAILED, ended=ended), settings=settings))
    records = JobRecords(*JOB.key, JOB, report)
    text, data = job_text.details(records, [], 3000, False), job_data.details(records, [])
    assert ("checkpoint-every" in text, bool(data["suggestions"])) == (suggested, suggested)
    assert data["attempts"][0]["lostSeconds"] == data["costs"]["lostSeconds"] == ended - 1600
    assert ("work lost: 20m (5.3 GPU-hours); spent saving: 45s (0.2 GPU-hours)" in text) == (ended == 2800)
