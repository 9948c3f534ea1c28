"""Where the framework's own resume gives the undisturbed run, so does ours. A script runs all three ways."""

import contextlib

import pytest

from tests.support.random_scripts import Case, Runner
from tests.support.ranks import FRAMEWORKS

CAREFUL = {"careful": True, "save": "epoch", "epochs": 3}
# The script's own checkpoint is that of the second epoch's end, and ours is from the middle of the third.
MOMENTS = {"transformers": "step 14", "lightning": "batch 2.2"}
IN_EVALUATION = {"transformers": "evaluating 14", "lightning": "evaluating 14.0"}
PLATEAU = {"schedule": "plateau", "ranks": 2, "rows": 21, "dropout": True, "moment": "batch 1.4"}
STOPS_EARLY = {"rows": 16, "evaluate": 2, "patience": 6, "moment": "batch 1.4"}


@pytest.fixture(scope="module")
def runners(server):
    with (
        contextlib.closing(Runner("transformers", server)) as first,
        contextlib.closing(Runner("lightning", server)) as second,
    ):
        yield {"transformers": first, "lightning": second}


def case(framework, moment=None, again=None, long=False, **options):
    label = "-".join(
        [framework, *(name if value is True else f"{name}={value}" for name, value in options.items())]
    )
    drains = [("drain", each) for each in (moment or MOMENTS[framework], again) if each]
    found = Case(framework, {**CAREFUL, **options}, drains)
    return pytest.param(found, id=label, marks=[pytest.mark.long] * long)


# Transformers 4.56 and 4.57 resume a script's own checkpoint from within a later epoch in another order.
WITHIN_AN_EPOCH = [case("transformers", save=2, moment="step 15")]
FORGETS_THE_SHUFFLE = FRAMEWORKS in ("frameworks-4.56", "frameworks-4")


@pytest.mark.parametrize(
    "script",
    [
        case("transformers", late="hook"),
        case("transformers", late="after_update"),
        case("transformers", late="helper", long=True),
        case("lightning", late="layer"),
        case("lightning", late="hook", ranks=2, moment="batch 2.1", long=True),
        case("lightning", ema="shared"),
        case("lightning", ema="lazy", long=True),
        case("transformers", ema="lazy"),
        case("lightning", grow=True),
        case("lightning", own_skip="stream", save=2, moment="batch 0.4"),
        case("lightning", own_skip="sampler", save=2),
        case("transformers", own_skip="stream", save=2, moment="step 5"),
        case("lightning", hard_rows=True),
        case("lightning", snapshots=True),
        case("transformers", snapshots=True),
        *WITHIN_AN_EPOCH * (not FORGETS_THE_SHUFFLE),
        case("lightning", rebuild="each_epoch"),
        case("lightning", rebuild="phase"),
        case("lightning", prune=True, rebuild="each_epoch"),
        case("lightning", clock=True, long=True),
    ],
)
def test_a_script_that_looks_after_itself_resumes_as_well_as_under_stock(runners, script):
    verdict = runners[script.framework].judge(script)
    assert (verdict.stock, verdict.kind) == ("equal", "equal"), f"{verdict.why}\n{verdict.log[-1500:]}"
    assert "resumed step" in verdict.log and "unchecked" not in verdict.log


@pytest.mark.parametrize(
    "script",
    [
        *WITHIN_AN_EPOCH * FORGETS_THE_SHUFFLE,
        case("lightning", workers=2, augment=True),
        case("lightning", workers=2, persistent=True, collator=True, evaluate="epoch", long=True),
        case("transformers", workers=2, collator=True, augment=True, save=2, moment="step 15"),
        case("transformers", workers=2, persistent=True, collator=True, evaluate=2, long=True),
        # Lightning 2.2 resumes such workers in their second epoch, so it takes a third to show its fault.
        case("lightning", "batch 1.2", "batch 2.2", workers=2, persistent=True, stream="shuffled"),
        case("transformers", collator=True, evaluate=2, moment="evaluating 14"),
        case("transformers", late="hook", count_steps=True),
        case("lightning", prune=True),
        case("transformers", rebuild="each_epoch", long=True),
        case("lightning", rebuild="group", moment="batch 0.2"),
        case("lightning", rebuild="flag", long=True),
        # The scheduler stays with the optimizer that was replaced, and must not steer the new one.
        case("lightning", rebuild="at_end", **PLATEAU),
        # Early stopping loads its own count, which going back to the epoch's start overwrites.
        case("lightning", reload=1, **STOPS_EARLY),
        case("lightning", rebuild="each_epoch", **STOPS_EARLY, long=True),
    ],
)
def test_what_stock_forgets_is_exact_too(runners, script):
    verdict = runners[script.framework].judge(script)
    assert verdict.stock != "equal"
    assert verdict.kind == "equal", f"{verdict.why}\n{verdict.log[-1500:]}"


@pytest.mark.parametrize("framework", MOMENTS)
def test_state_in_a_closure_is_called_inexact(runners, framework):
    verdict = runners[framework].judge(
        Case(framework, {"closure": True, "epochs": 3}, [("drain", MOMENTS[framework])])
    )
    assert (verdict.kind, "inexact: the next step's loss is" in verdict.why) == ("told", True), verdict.why


@pytest.mark.parametrize("framework", MOMENTS)
def test_if_our_checkpoint_is_inexact_the_scripts_own_is_resumed(runners, framework):
    options = {**CAREFUL, "closure": "each_epoch"}
    verdict = runners[framework].judge(Case(framework, options, [("drain", MOMENTS[framework])]))
    assert (verdict.stock, verdict.kind) == ("equal", "fell back"), f"{verdict.why}\n{verdict.log[-1500:]}"


@pytest.mark.parametrize(("framework", "moment"), IN_EVALUATION.items())
@pytest.mark.parametrize(("more", "kind"), [({}, "equal"), ({"closure": "each_epoch"}, "fell back")])
def test_a_drain_in_an_evaluation_leaves_a_witness_that_counts(runners, framework, moment, more, kind):
    options = {**CAREFUL, "evaluate": 2, "save": 6, "dropout": True, **more}
    verdict = runners[framework].judge(Case(framework, options, [("drain", moment)]))
    assert verdict.kind == kind, f"{verdict.why}\n{verdict.log[-1500:]}"
    assert "unchecked" not in verdict.log


@pytest.mark.parametrize(("framework", "moment"), IN_EVALUATION.items())
def test_a_checkpoint_that_a_start_saves_before_its_verdict_does_not_hide_that_verdict(
    runners, framework, moment
):
    # Either saves when the evaluation that the drain cut has been done again.
    options = {
        **CAREFUL,
        "evaluate": 2,
        "save": 2 if framework == "transformers" else "epoch",
        "closure": True,
    }
    verdict = runners[framework].judge(Case(framework, options, [("drain", moment)]))
    assert verdict.kind == "told" and "checked:" not in verdict.log.replace("unchecked:", ""), verdict.why


def test_with_no_checkpoint_of_the_scripts_an_inexact_run_goes_on_and_says_so(runners):
    disturbances = [("drain", "batch 0.1"), ("kill", "batch 1.2")]
    verdict = runners["lightning"].judge(
        Case("lightning", {**CAREFUL, "closure": "each_epoch"}, disturbances)
    )
    assert (verdict.kind, "inexact: the next step's loss" in verdict.why) == ("told", True), verdict.why


def test_an_evaluation_that_a_drain_left_out_raises_no_alarm_though_it_draws_from_the_collator(runners):
    options = {"accumulate": 2, "batch": 3, "collator": True, "evaluate": "epoch"}
    verdict = runners["transformers"].judge(Case("transformers", options, [("drain", "substep 2.1")]))
    assert verdict.kind == "equal", f"{verdict.why}\n{verdict.log[-1500:]}"
    assert "resumed step 2, unchecked" in verdict.log
