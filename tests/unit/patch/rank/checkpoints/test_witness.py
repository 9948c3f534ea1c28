"""When a step is the same, when it is another, and when it shows a bad checkpoint."""

import json
import math
from dataclasses import replace

import pytest

from hyperpod_graceful_patch.rank.checkpoints import markers, witness
from hyperpod_graceful_patch.rank.checkpoints.trial import Severity

SAVED = witness.Witness(["a"], [2.0], {"w": 3.0, "b": 1e-9}, [0.1], {"m": 1.0}, ["layers"], ["Adam"], "AVX2")
ON_GPU = {"hardware": None}


@pytest.mark.parametrize(
    ("change", "severity"),
    [
        ({}, Severity.AGREES),
        ({"gradients": {"w": 3.000001, "b": 3e-9}}, Severity.AGREES),
        ({"losses": [2.001], "gradients": {"w": 3.03, "b": 0.0}, **ON_GPU}, Severity.AGREES),
        ({"losses": [2.001]}, Severity.INEXACT),
        ({"losses": [2.1], **ON_GPU}, Severity.INEXACT),
        ({"gradients": {"w": 1.6, "b": 1e-9}}, Severity.INEXACT),
        ({"batches": ["b"], "losses": [9.0]}, Severity.INEXACT),
        ({"rates": [0.2]}, Severity.INEXACT),
        ({"moments": {}}, Severity.INEXACT),
        ({"structure": ["layers", "hook 1 on w"]}, Severity.INEXACT),
        ({"losses": [4.1]}, Severity.BAD),
        ({"losses": [math.nan]}, Severity.BAD),
        ({"gradients": {"w": 1.4, "b": 1e-9}}, Severity.BAD),
        ({"gradients": {"w": 3.0}}, Severity.BAD),
        ({"optimizers": ["SGD"]}, Severity.BAD),
    ],
)
def test_a_step_is_judged(change, severity):
    assert witness.compare(SAVED, replace(SAVED, **change)).severity == severity


def test_what_was_not_seen_is_not_called_checked():
    blind = replace(SAVED, gradients=None)
    assert witness.compare(blind, blind).severity == Severity.UNCHECKED


def test_an_overflow_that_both_runs_have_is_no_difference():
    overflow = replace(SAVED, gradients={"w": math.inf, "b": math.nan})
    assert witness.compare(overflow, overflow).severity == Severity.AGREES


def test_a_witness_that_left_an_evaluation_out_cannot_condemn_a_checkpoint():
    assert (
        witness.compare(replace(SAVED, provisional=True), replace(SAVED, losses=[9.0])).severity
        == Severity.UNCHECKED
    )


@pytest.mark.parametrize(("generators", "severity"), [("a", Severity.IN_DOUBT), ("b", Severity.UNCHECKED)])
def test_such_a_witness_casts_doubt_unless_the_evaluation_drew_random_numbers(generators, severity):
    saved = replace(SAVED, provisional=True, generators="a")
    assert witness.compare(saved, replace(SAVED, losses=[9.0], generators=generators)).severity == severity


def test_it_is_stored_beside_the_state_and_a_damaged_one_is_none(tmp_path):
    markers.state_file(tmp_path, 1).touch()
    witness.write(tmp_path, 1, SAVED)
    assert witness.read(tmp_path, 1) == SAVED
    (tmp_path / "hyperpod-graceful.rank-1.witness").write_text('{"version": 1, "batches"')
    assert witness.read(tmp_path, 1) is None


def test_a_key_that_a_later_release_has_added_is_ignored(tmp_path):
    markers.state_file(tmp_path, 0).touch()
    witness.write(tmp_path, 0, SAVED)
    path = tmp_path / "hyperpod-graceful.rank-0.witness"
    path.write_text(json.dumps({**json.loads(path.read_text()), "added": 1}))
    assert witness.read(tmp_path, 0) == SAVED


def test_other_data_after_a_hurried_drain_is_worth_a_try_but_hides_no_other_ranks_difference():
    doubt = witness.compare(replace(SAVED, provisional=True), replace(SAVED, batches=["other"]))
    assert doubt.about_data and Severity.UNCHECKED < doubt.severity < Severity.INEXACT
