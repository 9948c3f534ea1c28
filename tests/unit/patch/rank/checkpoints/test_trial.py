"""What follows a start whose first step differs."""

import pytest

from hyperpod_graceful_patch.rank.checkpoints.trial import (
    Approach,
    Finding,
    Restored,
    Severity,
    Situation,
    Tried,
    approaches,
    next_plan,
)

FIRST, BARE = Approach(), Approach(Restored.NONE)
INEXACT, BAD, RAISED = Severity.INEXACT, Severity.BAD, Severity.RAISED


def plan(*severities, scripts="none", other_command=False, witness=True):
    tried = tuple(Tried(*each) for each in zip((FIRST, BARE), severities, strict=False))
    found = next_plan(
        tried, Finding(severities[-1], "why"), [FIRST, BARE], Situation(scripts, other_command, witness)
    )
    return found and (found.mode, found.approach)


@pytest.mark.parametrize(
    ("severities", "situation", "wanted"),
    [
        ([Severity.UNCHECKED], {}, None),
        ([INEXACT], {}, ("again", BARE)),
        ([RAISED, Severity.AGREES], {}, None),
        ([INEXACT, INEXACT], {}, ("final", FIRST)),
        ([BAD, INEXACT], {}, None),
        ([INEXACT, INEXACT], {"scripts": "older"}, ("scripts", None)),
        ([INEXACT, INEXACT], {"other_command": True}, ("other", None)),
        ([BAD, RAISED], {}, ("bad", None)),
        ([BAD, BAD], {"scripts": "this"}, ("final", FIRST)),
        ([RAISED, RAISED], {}, ("bad", BARE)),
        ([RAISED, RAISED], {"witness": False}, None),
        ([RAISED, RAISED], {"scripts": "this"}, ("plain", None)),
        ([RAISED, RAISED], {"scripts": "older"}, ("scripts", None)),
    ],
)
def test_the_next_start(severities, situation, wanted):
    assert plan(*severities, **situation) == wanted


def test_hooks_that_write_files_are_run_again_last_or_never():
    def reruns(rule):
        return [
            each.reruns_epoch_start for each in approaches(FIRST, [Restored.SAFE, Restored.NONE], rule, False)
        ]

    assert reruns("harmless") == [False, False, True, True]
    assert reruns("never") == [False, False]
    three = approaches(FIRST, [Restored.SAFE, Restored.NO_FLAGS, Restored.NONE], "last", False)
    assert [each.reruns_epoch_start for each in three] == [False] * 3 + [True] * 3


def test_other_data_is_first_taken_for_a_script_that_skips_by_itself():
    assert approaches(FIRST, [Restored.SAFE, Restored.NONE], "never", True)[0] == Approach(skips_data=False)
