"""The pure decisions behind a JobReport."""

import json
from dataclasses import replace
from itertools import permutations

import pytest

from hyperpod_graceful.controller.reports import bounds, writer
from hyperpod_graceful.controller.reports.expiry import expired
from hyperpod_graceful.controller.reports.update import Observation, phase, updated, with_gap
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.endings import Ending, read_ending
from hyperpod_graceful.model.reports import Gap, Preemptions, Report, read_report, report_body
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import (
    AttemptReport,
    Checkpoint,
    Failure,
    Incident,
    OutcomeRecord,
    PodReport,
    Protection,
)
from tests.support.operator_harness import JOB, POD

BLANK = Report("team", "job", "job-uid", 0)
RUNNING = AttemptReport("0/2", 0, 2, 0, began=1000)
FAILED = replace(RUNNING, ended=1100, outcome="failed")
PREEMPTED = replace(RUNNING, ended=1100, outcome="interrupted", preempted=True)
CAUSE = Failure("exception", "raised OSError", "OSError: secret", "b", 1094, 90, 13, lines=("secret",))
EFFECT = Failure("exception", "raised RuntimeError", "closed by peer", "a", 1089, 89, 0, is_secondary=True)
SAVED = Checkpoint(40, "/fsx/checkpoint-40", 2, at=1099, reason="drain", seconds_of_work_saved=70)
LOOPING = replace(POD, running=False, restarts=2, endings=(Ending("c", "a", 0, "unknown", 1),))


def seen(*attempts, job=JOB, now=2000, state="running", **fields):
    heard = [PodReport(state, (attempt,)) for attempt in attempts] or [PodReport(state)] * bool(state)
    return Observation(job, now, **{"pods": [POD], "pod_reports": heard, "nodes": {"b": "node-b"}, **fields})


def fold(*observations, report=BLANK, log_text=True):
    for observation in observations:
        report = read_report(report_body(updated(report, observation, log_text)))  # as a new writer would
    return report


def killed(at, reason="OOMKilled", message=""):
    return read_ending(
        "b", {"containerID": f"c://{at}", "exitCode": 137, "reason": reason, "message": message}, at
    )


def test_the_first_failure_is_the_earliest_cause_in_whatever_order_pods_speak_and_clocks_run():
    later = replace(CAUSE, pod="c", rank=20, at=1091, elapsed=92)
    words = [
        replace(FAILED, failure=EFFECT, detail="a"),
        replace(FAILED, began=1004, failure=CAUSE, detail="b"),
        replace(FAILED, began=999, failure=later, detail="c"),
    ]
    for order in permutations(words):
        report = fold(*map(seen, order))
        first, (attempt,) = report.first_failure, report.attempts
        assert (first.rank, first.node, attempt.outcome, attempt.detail) == (13, "node-b", "failed", "b")


def test_an_oom_kill_of_a_container_is_the_cause_of_what_its_peers_see():
    for order in permutations([seen(endings=[killed(1090)]), seen(replace(FAILED, failure=EFFECT))]):
        report = fold(*order)
        assert (report.first_failure.kind, report.first_failure.node) == ("oom", "node-b")
        assert report.attempts[0].failure == report.first_failure


def test_an_oom_kill_ends_the_attempt_and_one_after_a_completed_attempt_is_not_its_failure():
    assert fold(seen(RUNNING), seen(endings=[killed(1090)])).attempts[0].outcome == "failed"
    done = fold(seen(replace(FAILED, outcome="completed")), seen(endings=[killed(1101)]))
    assert (done.attempts[0].outcome, done.first_failure) == ("completed", None)


def test_a_crash_loop_is_reported_by_its_first_crash_until_an_attempt_fails():
    tail = "[hyperpod-graceful] the command ended before the agent started"
    report = fold(*(seen(endings=[killed(at, "Error", tail)]) for at in (10, 20, 30)))
    assert (report.first_failure.kind, report.first_failure.at, report.outcomes.unknown) == ("command", 10, 3)
    assert fold(seen(replace(FAILED, failure=CAUSE)), report=report).first_failure.rank == 13


def test_a_rank_that_only_lost_a_preempted_pod_has_not_failed():
    for order in permutations([PREEMPTED, replace(FAILED, failure=EFFECT)]):
        report = fold(*map(seen, order))
        assert (report.attempts[0].outcome, report.first_failure) == ("interrupted", None)


def test_a_key_that_is_used_again_is_another_attempt():
    short, resumed_later = replace(PREEMPTED, ended=1010), replace(RUNNING, began=1020, resumed_step=40)
    for order in permutations([short, resumed_later]):
        attempts = fold(*map(seen, order * 2)).attempts
        assert [(a.number, a.outcome, a.resumed_step) for a in attempts] == [
            (1, "interrupted", None),
            (2, None, 40),
        ]


def test_an_attempt_whose_end_no_pod_reported_ends_unknown_until_one_does():
    report = fold(seen(RUNNING), seen(job=replace(JOB, suspended=True), pods=[], state=None))
    assert (report.verdict, report.attempts[0].outcome) == ("suspended", "unknown")
    assert fold(seen(PREEMPTED), report=report).attempts[0].ended == 1100


def test_preemptions_checkpoints_and_endings_are_counted_once():
    saved = replace(PREEMPTED, checkpoints=(replace(SAVED, step=30, reason="periodic", at=1030), SAVED))
    lost = replace(PREEMPTED, key="1/2", began=1200, ended=1300)
    ending = Ending("id", "a", 1100, "timed-out", report=saved)
    report = fold(seen(replace(RUNNING, preempted=True)), *[seen(saved, lost, endings=[ending, ending])] * 2)
    assert report.preemptions == Preemptions(saved=1, unsaved=1, kept_seconds=70)
    assert ([each.step for each in report.checkpoints], report.outcomes.timed_out) == ([30, 40], 1)


@pytest.mark.parametrize(
    ("job", "gone", "verdict"),
    [
        ({}, False, "pending"),
        ({"running": True}, False, "running"),
        ({"running": True, "suspended": True}, False, "suspended"),
        ({"running": True}, True, "deleted"),
        ({"finished": True}, True, "completed"),
        ({"finished": True, "failed": True, "running": True}, False, "failed"),
    ],
)
def test_the_verdict_stays_when_the_job_is_deleted(job, gone, verdict):
    report = fold(seen(job=replace(JOB, **job), gone=gone, state="ready"))
    assert (report.verdict, bool(report.finished)) == (verdict, verdict in ("deleted", "completed", "failed"))
    assert fold(seen(gone=True), report=report).verdict == (verdict if report.finished else "deleted")


@pytest.mark.parametrize(
    ("observation", "attempts", "expected"),
    [
        (seen(state="ready"), 0, "starting"),
        (seen(state="ready", job=replace(JOB, running=True)), 1, "restarting"),
        (seen(), 1, "training"),
        (seen(state=None, job=replace(JOB, running=True)), 0, "training"),
        (seen(state="draining"), 1, "draining"),
        (seen(gone=True), 1, "draining"),
        (seen(state="completed", job=replace(JOB, finished=True)), 1, "held"),
        (seen(state="ready", pods=[POD, LOOPING]), 0, "crash-looping"),
        (seen(pods=[POD, LOOPING]), 1, "training"),
    ],
)
def test_the_phase(observation, attempts, expected):
    assert phase(replace(BLANK, attempt_count=attempts), observation) == expected


@pytest.mark.parametrize(("now", "seconds", "gaps"), [(105, 80, ()), (400, 0, (Gap(100, 400),))])
def test_a_new_writer_bridges_a_handover_and_states_a_gap(now, seconds, gaps):
    pods = [replace(POD, holds_gpus=8)] * 2
    report = fold(seen(now=now, pods=pods), report=with_gap(fold(seen(now=100, pods=pods)), pods, now))
    assert (report.gpu_seconds.training, report.gaps) == (seconds, gaps)


def test_time_with_no_pods_is_no_gap_but_pods_that_came_unwatched_are():
    queued = fold(seen(now=100, pods=[], state=None))
    assert with_gap(queued, [], 900).gaps == ()
    assert with_gap(queued, [replace(POD, created=700)], 900).gaps == (Gap(700, 900),)


def test_without_log_text_nothing_of_the_script_is_stored():
    attempt = replace(FAILED, failure=CAUSE, detail="secret", resume_check="secret")
    attempt = replace(attempt, incidents=(Incident("save-failed", "secret"),))
    endings = [Ending("id", "b", 1100, "failed", 1, "secret", report=attempt), killed(5000, message="secret")]
    observations = [seen(attempt, endings=endings[:1]), seen(endings=endings[1:])]
    assert "secret" in json.dumps(report_body(fold(*observations)))
    for count in (1, 2):
        assert "secret" not in json.dumps(report_body(report := fold(*observations[:count], log_text=False)))
    assert report.attempts[0].failure.message == "raised OSError"
    assert [each.kind for each in report.attempts[0].incidents] == ["save-failed"]


@pytest.mark.parametrize("letter", ["x", "\N{FIRE}"])
def test_a_report_stays_small_says_what_it_dropped_and_counts_none_of_that_again(letter):
    text = letter * 4000
    failure = replace(CAUSE, message=text, lines=(text,) * 64)
    attempts = [
        replace(
            PREEMPTED, began=n * 100, ended=n * 100 + 50, failure=failure, detail=text, checkpoints=(saved,)
        )
        for n in range(1, 31)
        for saved in [replace(SAVED, step=n, at=n, path=text, loop=f"{n}{text}")]
    ]
    many = tuple(f"{n}{text}" for n in range(64))
    said = {"resume_check": text, "fresh_loops": many, "incidents": tuple(map(Incident, many, many))}
    attempts = [replace(each, **said) for each in attempts]
    endings = [
        Ending(f"{n:012}", f"pod-{n}", n, "interrupted" if n else "failed", detail=text) for n in range(1000)
    ]
    protected = seen(pod_reports=[PodReport(protection=Protection(False, None, (text,) * 64))])
    report = fold(seen(*attempts, endings=endings), protected)
    for _ in range(2):
        report = bounds.within_bytes(fold(seen(*attempts, endings=endings), report=report))
        assert len(json.dumps(report_body(report))) < 256 * 1024
        assert len(report.attempts) + report.dropped.attempts == report.attempt_count == 30
        assert len(report.checkpoints) + report.dropped.checkpoints == report.preemptions.saved == 30
        assert len(report.endings) + report.dropped.endings == report.outcomes.interrupted + 1 == 1000
        assert (report.attempts[0].number, report.attempts[-1].number) == (1, 30)
    assert letter != "x" or report.endings[0].outcome == "failed"


def test_the_end_of_a_thousand_pods_over_two_minutes_takes_few_writes():
    stored, written_at, writes = fold(seen(RUNNING, now=0)), 0, 0
    report = stored
    for second in range(1, 126):
        endings = [Ending(f"{second}-{n}", "pod", second, "interrupted") for n in range(8)]
        report = updated(report, seen(now=second, gone=True, endings=endings, pods=[POD] * (second < 125)))
        if writer.is_due(stored, report, second - written_at, 1000):
            stored, written_at, writes = report, second, writes + 1
    assert (writes <= 20, stored.outcomes.interrupted) == (True, 1000)


def test_gpu_seconds_alone_are_written_once_a_minute():
    pods = [replace(POD, holds_gpus=8)]
    stored = fold(seen(RUNNING, now=0, pods=pods))
    later = fold(seen(RUNNING, now=30, pods=pods), report=stored)
    assert [writer.is_due(stored, later, seconds, 1) for seconds in (30, 60)] == [False, True]


def test_reports_expire_after_their_job_and_a_full_namespace_loses_its_oldest_ended_ones():
    def names(most):
        times = {
            "old": (1, 2),
            "finished": (3, None),
            "gone": (95, 96),
            "newer": (97, 98),
            "live": (None, None),
        }
        reports = [replace(BLANK, job=name, finished=a, gone=b) for name, (a, b) in times.items()]
        listed = [
            report_body(each)["metadata"] for each in (*reports, replace(reports[2], namespace="other"))
        ]
        return [each["name"].split("-")[0] for each in expired(listed, 100, 10, most)]

    assert names(4) == ["old"]
    assert names(3) == ["old", "gone"]
    assert names(1) == ["old", "gone", "newer", "finished"]


FIRST_LOOP = replace(SAVED, loop="pretrain")
HAD_SAVED = replace(PREEMPTED, checkpoints=(replace(FIRST_LOOP, step=30, at=1030), FIRST_LOOP))
FRESH = replace(RUNNING, key="1/2", began=1200, fresh_loops=("pretrain",))


def incident_kinds(report):
    return [[each.kind for each in attempt.incidents] for attempt in report.attempts]


@pytest.mark.parametrize("log_text", [True, False])
def test_a_start_that_finds_nothing_names_the_last_checkpoint_once(log_text):
    saved_again = replace(FRESH, checkpoints=(replace(FIRST_LOOP, step=5, at=1250),))
    for order in permutations([HAD_SAVED, saved_again]):
        report = fold(*map(seen, order * 2), log_text=log_text)
        assert incident_kinds(report) == [[], ["checkpoint-lost"]]
        assert "step 40, /fsx/checkpoint-40" in report.attempts[1].incidents[0].text
    again = replace(FRESH, key="2/2", began=1400)
    assert incident_kinds(fold(seen(HAD_SAVED, FRESH, again))) == [[], ["checkpoint-lost"], []]


def test_a_loop_that_never_saved_before_has_lost_nothing():
    first_start = replace(HAD_SAVED, fresh_loops=("pretrain",))
    assert incident_kinds(fold(seen(first_start, replace(FRESH, fresh_loops=("tune",))))) == [[], []]


def test_a_loops_last_checkpoint_is_remembered_however_many_the_next_loop_saves():
    later = [replace(SAVED, step=100 + n, at=1100 + n, loop="tune") for n in range(40)]
    saving = [seen(replace(RUNNING, checkpoints=(each,))) for each in later]
    assert incident_kinds(fold(seen(HAD_SAVED), *saving, seen(FRESH))) == [[], ["checkpoint-lost"]]


@pytest.mark.parametrize("log_text", [True, False])
def test_a_pod_that_gave_up_waiting_for_a_replacement_says_so(log_text):
    detail = "no replacement came within 1800s"
    record = json.dumps(codec.to_json(OutcomeRecord("interrupted", 143, detail=detail, report=PREEMPTED)))
    ending = read_ending("a", {"containerID": "c://1", "exitCode": 143, "message": record}, 2900)
    report = fold(seen(PREEMPTED), seen(endings=[ending], now=2901), log_text=log_text)
    assert [(each.outcome, each.exit, each.detail) for each in report.endings] == [
        ("interrupted", 143, detail)
    ]
    assert (report.first_failure, report.preemptions.unsaved) == (None, 1)


@pytest.mark.parametrize(
    ("status", "expected"), [({}, "running"), ({"jobsStatus": [{"ready": 0}]}, "pending")]
)
def test_a_train_job_whose_controller_lists_no_jobs_runs_when_its_pods_do(status, expected):
    job = KINDS["TrainJob"].read_job(
        {"metadata": {"name": "j", "namespace": "n", "uid": "u"}, "status": status}
    )
    observation = seen(job=job, state=None)
    assert fold(observation).verdict == expected
    assert (phase(BLANK, observation) == "training") == (expected == "running")
    assert fold(seen(job=job, state=None, pods=[replace(POD, running=False)])).verdict == "pending"
