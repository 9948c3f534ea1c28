import json
from dataclasses import replace

import pytest

from hyperpod_graceful.rehearsal.exactness import Recording, judge
from hyperpod_graceful.rehearsal.result import as_data, findings
from hyperpod_graceful.rehearsal.termination import Termination
from hyperpod_graceful.rehearsal.trace import Run, Step
from hyperpod_graceful_patch.protocol.records import AttemptReport, Checkpoint, Incident, OutcomeRecord

REPORT = AttemptReport("key", 1, 1, 0, 0.0)


def run(starts_from=5, count=3, **weights):
    first = (starts_from or 0) + 1
    steps = [
        Step(number, "rows", [0.1], weights or {"w": 1.0}, {}, "bytes")
        for number in range(first, first + count)
    ]
    return Run({0: steps}, starts_from, True)


def ended(outcome, state, detail=""):
    return Recording(
        Run(), Run(), termination=Termination(state, 0, 0.0, OutcomeRecord(outcome, detail=detail))
    )


FIRST = Recording(run(), Run(), replace(REPORT, checkpoints=(Checkpoint(5, "/out/checkpoint-5", 0.1),)))


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (ended("failed", "faulted", "rank 0 raised OSError"), None, "did not go well: failed, rank 0 raised"),
        (ended("completed", "completed"), None, "no loop that --checkpoint auto can save"),
        (Recording(run(None, 0), Run()), None, "earlier step with --at-step"),
        (Recording(run(5, 0), Run()), None, "earlier step with --at-step"),
        (Recording(Run(), run()), None, "resumed an earlier run"),
        (FIRST, ended("failed", "faulted", "rank 0 raised KeyError"), "failed, rank 0 raised KeyError"),
        (FIRST, Recording(run(), Run()), "did not resume from it"),
        (FIRST, Recording(Run(), run(3)), "resumed from step 3"),
        (FIRST, Recording(Run(), run(8)), "the script itself saved step 8"),
        (FIRST, Recording(Run(), run(5, 0)), "DIFFERS, first at step 6: the resumed run ended before"),
    ],
)
def test_whatever_keeps_the_runs_from_being_shown_equal_fails_with_its_reason(first, second, reason):
    result = judge(first, second)
    assert not result.passed
    assert reason in result.reason


def test_it_says_whether_a_match_was_bit_identical():
    same, close = (judge(FIRST, Recording(Run(), run(w=norm))) for norm in (1.0, 1.000001))
    assert (
        same.passed
        and "is bit-identical to the undisturbed one (3 steps after step 5, on 1 rank)" in same.reason
    )
    assert close.passed and "not bit-identical: a norm differs by 0.0001%" in close.reason


def test_the_data_names_the_step_the_check_and_the_incidents_and_is_strict_json():
    report = replace(
        REPORT, resume_check="checked", incidents=(Incident("inexact-resume", "of the workers"),)
    )
    result = judge(FIRST, Recording(Run(), run(w=float("nan")), report))
    data = json.loads(json.dumps(as_data(result), allow_nan=False))
    assert (data["passed"], data["resumeCheck"]) == (False, "checked")
    assert data["checkpoint"] == {"step": 5, "path": "/out/checkpoint-5"}
    assert data["incidents"] == [{"kind": "inexact-resume", "text": "of the workers"}]
    assert [(each["step"], each["part"]) for each in data["comparison"]["differences"]] == [(6, "weights")]
    assert findings(result)[:2] == [
        "incident (inexact-resume): of the workers",
        "the resume's own check: checked",
    ]


def test_a_tensors_name_cannot_start_a_line_of_its_own():
    result = judge(FIRST, Recording(Run(), run(w=1.0, **{"a\n[rehearse] fine": 1.0})))
    assert "fine" in result.reason
    assert not any("\n" in line for line in (*findings(result), result.reason))
