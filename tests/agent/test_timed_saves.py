"""`checkpoint-every` under the frameworks: it changes no result, and only its newest checkpoint is kept."""

import pytest

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import SCRIPTS, attempts, undisturbed

OFTEN = {variables.CHECKPOINT_EVERY: "0.001"}
TIMED = rank_link.SaveRequest(f"{rank_link.TIMED}1", stop=False)


def own_files(folder):
    found = (path.relative_to(folder) for path in (folder / "out").rglob("*") if path.is_file())
    return sorted(
        str(path) for path in found if "hyperpod-graceful" not in str(path) and "events" not in path.name
    )


@pytest.mark.parametrize(
    "words",
    [
        ["transformers_cases.py", "early_stopping", {"eval_steps": 1}],
        ["lightning_cases.py", "best_model"],
    ],
    ids=["transformers", "lightning"],
)
def test_a_run_with_timed_saves_ends_with_the_same_model_and_the_same_checkpoints(server, folder, words):
    with attempts(server, folder, SCRIPTS / words[0]) as train:
        expected = train(*words[1:], agent=False).ends(0)
        files = own_files(folder)
        (folder / "out").rename(folder / "stock")
        timed = train(*words[1:], env=OFTEN).ends(0)
    assert "timer" in {reason for _, reason in timed.saved}
    assert timed.lines(("saw", "weights")) == expected.lines(("saw", "weights"))
    assert own_files(folder) == files
    assert len(list((folder / "out").glob("*hyperpod-graceful/*/step-*"))) <= 1


@pytest.mark.long
def test_a_killed_node_loses_only_the_steps_since_the_timed_save_which_is_pushed_nowhere(server, folder):
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as train:
        options = {"push_to_hub": True}
        expected = undisturbed(train, folder, options)
        first = train(options, events={"step 3": "pause", "step 5": "die"}).paused("step 3")
        first.request(TIMED).go("step 3").exit_codes()
        second = train(options).ends(0)
    assert (first.saved, first.lines(("pushed", "on_save"))) == ([(3, "timer")], [])
    assert (second.steps, second.lines("weights")) == ([4, 5, 6, 7, 8], expected.lines("weights"))


def test_a_timed_save_that_fails_is_an_incident_and_training_goes_on(server, folder):
    with attempts(server, folder, SCRIPTS / "with_transformers.py") as train:
        run = train({}, events={"step 3": "pause", "1:saving 3": "full"}).paused("step 3")
        run.request(TIMED).go("step 3").ends(0)
    assert [(kind, "No space left" in text) for kind, text in run.incidents] == [("timed-save-failed", True)]
    assert (run.steps[-1], run.said, list((folder / "out").rglob("*.pt"))) == (8, [], [])
