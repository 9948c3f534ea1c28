"""`checkpoint-on-failure`, from the annotation or the flag to the ranks' variable."""

import pytest

from hyperpod_graceful.cli import run
from hyperpod_graceful.cli.main import main
from hyperpod_graceful.cli.parser import parse
from hyperpod_graceful_patch.variables import CHECKPOINT_ON_FAILURE
from tests.unit.operator.test_checkpoint_every import NOT_SAVING, SAVING, codes, injected

KEY = "hyperpod-graceful/checkpoint-on-failure"


@pytest.mark.parametrize(
    ("layers", "variable"),
    [
        ([SAVING], None),
        ([SAVING | {KEY: "Yes"}], "true"),
        ([SAVING, {KEY: "true"}], "true"),
        ([{KEY: "false"}, SAVING | {KEY: "true"}], None),
        ([NOT_SAVING, SAVING | {KEY: "true"}], None),
    ],
)
def test_it_is_off_until_a_job_or_its_namespace_asks(layers, variable):
    assert injected(*layers, variable=CHECKPOINT_ON_FAILURE) == (variable, [])
    assert codes(*layers) == []


def test_with_checkpoint_off_it_is_warned_of():
    variable, [warning] = injected({KEY: "true"}, variable=CHECKPOINT_ON_FAILURE)
    assert (variable, warning) == (None, f"{KEY} saves nothing unless hyperpod-graceful/checkpoint is auto")
    assert codes({KEY: "true"}) == ["on-failure-without-checkpoint"]


@pytest.mark.parametrize("command", ["run", "rehearse"])
def test_the_flag_needs_checkpoint_auto(command, capsys):
    args = parse([command, "--checkpoint=auto", "--checkpoint-on-failure", "true"])
    assert run.environment(args)[CHECKPOINT_ON_FAILURE] == "true"
    assert main([command, "--checkpoint-on-failure", "--", "false"]) == 2
    assert "unless you also give --checkpoint auto" in capsys.readouterr().err
