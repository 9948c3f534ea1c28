"""`checkpoint-every`, from the annotation or the flag to the ranks' variable."""

import pytest

from hyperpod_graceful.cli import run
from hyperpod_graceful.cli.main import main
from hyperpod_graceful.cli.parser import parse
from hyperpod_graceful.injection.pod import inject
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.model.settings import Settings, explain, resolve
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful_patch.variables import CHECKPOINT_EVERY

ON = Settings(enabled=True)
SAVING = {"hyperpod-graceful/checkpoint": "auto"}
NOT_SAVING = {"hyperpod-graceful/checkpoint": "off"}
SPEC = {"containers": [{"name": "trainer", "command": ["hyperpodrun", "train.py"]}]}
VALUES = [("10m", "600"), (" 1 h 30 min", "5400"), ("90", "90"), ("Auto", "auto"), ("off", None)]


def every(value):
    return {"hyperpod-graceful/checkpoint-every": value}


def injected(*layers, variable=CHECKPOINT_EVERY):
    settings, warnings = resolve(layers, ON)
    (trainer,) = inject({"spec": SPEC}, settings, SidecarSpec("image")).pod["spec"]["containers"]
    return {each["name"]: each.get("value") for each in trainer["env"]}.get(variable), warnings


def codes(annotations, *inherited):
    job = HYPERPOD.build_job({"name": "job", "annotations": annotations}, SPEC)
    return [each.code for each in check_job(job, inherited, ON) if each.code != "checkpoint-no-volume"]


@pytest.mark.parametrize(("given", "variable"), VALUES)
def test_the_annotation_and_the_flag_give_the_ranks_the_same_value(given, variable, monkeypatch):
    assert injected(SAVING | every(given)) == (variable, [])
    assert codes(SAVING | every(given)) == []
    monkeypatch.setenv(CHECKPOINT_EVERY, "7")
    for command in ("run", "rehearse"):
        args = parse([command, "--checkpoint=auto", "--checkpoint-every", given, "true"])
        assert run.environment(args).get(CHECKPOINT_EVERY) == variable


@pytest.mark.parametrize("bad", ["", "0", "-5m", "true", "500 steps", "nan"])
def test_a_value_that_cannot_be_read_starts_no_timer_and_says_what_can(bad):
    variable, (warning,) = injected(SAVING | every(bad), every("10m"))
    assert variable is None and "expected auto, off, or a duration" in warning
    assert codes(SAVING | every(bad)) == ["bad-annotation"]


@pytest.mark.parametrize("own", [every("10m"), every("auto") | NOT_SAVING])
def test_a_timer_with_checkpoint_off_is_warned_of(own):
    assert injected(own) == (
        None,
        ["hyperpod-graceful/checkpoint-every saves nothing unless hyperpod-graceful/checkpoint is auto"],
    )
    assert codes(own) == ["timer-without-checkpoint"]


def test_the_namespace_may_supply_either_half_and_a_job_may_opt_out():
    assert injected(every("10m"), SAVING) == injected(SAVING, every("10m")) == ("600", [])
    assert injected(NOT_SAVING, SAVING | every("10m")) == (None, [])
    assert codes(every("10m"), SAVING) == codes(NOT_SAVING, SAVING | every("10m")) == []


@pytest.mark.parametrize("command", ["run", "rehearse"])
def test_the_flag_with_checkpoint_off_is_an_error(command, capsys):
    assert main([command, "--checkpoint-every=10m", "--", "false"]) == 2
    assert "unless you also give --checkpoint auto" in capsys.readouterr().err


def test_the_setting_is_shown_as_an_annotation_would_have_it():
    shown = {each.name: (each.value, each.source) for each in explain({"job": every("10m")}, ON)}
    assert shown["checkpoint-every"] == ("600s", "job")
