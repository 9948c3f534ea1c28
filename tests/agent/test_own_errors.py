"""An error in our own code, as on a version that we have not met, never ends the training."""

import pytest

from hyperpod_graceful_patch.rank.checkpoints import markers
from tests.support.breaking import ERROR, with_broken
from tests.support.random_scripts import results
from tests.support.ranks import SCRIPTS, attempts, drained, undisturbed

OPTIONS = {"workers": 1, "stream": "plain", "max_steps": 6, "evaluate": 2, "save": 2}


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
@pytest.mark.parametrize(
    ("function", "in_worker"),
    [("generators.of_process", False), ("generators.of_process", True), ("tensors.digest", False)],
)
def test_training_outlives_an_error_in_following_the_data(server, folder, framework, function, in_worker):
    script = SCRIPTS / f"mixed_{framework}.py"
    when = f"bool(torch.utils.data.get_worker_info()) == {in_worker}"
    broken = with_broken(f"state.{function}", script, folder, when)
    with attempts(server, folder, script) as train:
        expected = results(undisturbed(train, folder, OPTIONS, world=1).log)
    with attempts(server, folder, broken) as train:
        run = train(OPTIONS, world=1).ends(0)
    assert expected and results(run.log) == expected
    assert any(ERROR in text for text in run.risks)


def test_a_drain_ends_the_rank_though_its_witness_meets_an_error(server, folder):
    when = f"glob.glob('out/*/{markers.NAME}')"
    broken = with_broken("state.generators.of_process", "with_transformers.py", folder, when)
    with attempts(server, folder, broken) as train:
        # The witness step begins an epoch, and no step may follow it.
        run = train({}, events={"step 6": "pause", "witness begin 8": "out of memory"}).drain_at("step 6")
    assert (run.saved, run.lines("witness")) == ([(6, "drain")], [])
    assert any(ERROR in text for text in run.risks)


WITH_DEBUG_LOG = """
import runpy
from hyperpod_graceful_patch import log

log.IS_ON = True  # The fork server may have loaded the module, and so read its variable, already.
runpy.run_path({script!r}, run_name="__main__")
"""


def with_debug_log(script, folder):
    (folder / "logged.py").write_text(WITH_DEBUG_LOG.format(script=str(script)))
    return folder / "logged.py"


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_debug_log_shows_each_decision_and_no_traceback_while_all_is_well(server, folder, framework):
    with attempts(server, folder, with_debug_log(SCRIPTS / f"with_{framework}.py", folder)) as train:
        log = drained(train, {}, "step 3", world=1).log + train({}, world=1).ends(0).log
    for text in ("the decision is SAVE", "saved Checkpoint(step=3", "agree on Choice", "step 3 is checked"):
        assert text in log
    assert "Traceback" not in log, log


def test_the_debug_log_shows_the_traceback_of_an_error_that_training_outlives(server, folder):
    broken = with_broken("state.generators.of_process", "with_transformers.py", folder)
    with attempts(server, folder, with_debug_log(broken, folder)) as train:
        log = train({}, world=1).ends(0).log
    assert "Traceback" in log and f"\nRuntimeError: {ERROR}" in log
