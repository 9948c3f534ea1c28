"""A resumed `fit()` takes the same samples, at the same rates, to the same model as an undisturbed one."""

import os

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from tests.support.object_store import object_store
from tests.support.ranks import DRAIN, FRAMEWORKS, SCRIPTS, assert_resumes_exactly, attempts

long = pytest.mark.long


@pytest.fixture
def train(server, folder):
    with attempts(server, folder, SCRIPTS / "lightning_cases.py") as start:
        yield start


def case(name, *moments, options=None, world=1, marks=()):
    how = ["killed"] * isinstance(moments[0], tuple)
    label = "-".join(map(str, [name, *how, *(options or ()), *[world] * (world > 1)]))
    return pytest.param([name, options or {}], moments, world, id=label, marks=marks)


@pytest.mark.parametrize(
    ("words", "moments", "world"),
    [
        case("plain", "batch 0.2", "validating 6.1", "batch 1.3", "batch 1.5", marks=long),
        case("plain", "batch 0.2", "validating 6.1", "batch 1.3", world=2),
        case(
            "plain",
            "batch 1.1",
            "validating 10.0",
            options={"val_check_interval": 2, "max_steps": 15},
            marks=long,
        ),
        case("periodic", ("die", "batch 0.4"), ("die", "validating 6.1"), ("die", "batch 1.4")),
        case("own_generator", "batch 0.2", "batch 1.2", marks=long),
        case("persistent_workers", "batch 0.2", "validating 6.0", "batch 1.2", marks=long),
        case("augmentation", "batch 0.2", "batch 1.2"),
        case("stream", "batch 0.2", "batch 1.4", "validating 12.0"),
        case(
            "stateful_loader",
            "batch 0.2",
            "batch 1.2",
            "validating 12.0",
            marks=pytest.mark.skipif(FRAMEWORKS == "frameworks-oldest", reason="it has no torchdata"),
        ),
        case("own_stateful_loader", "batch 0.2", "batch 1.2", marks=long),
        case("two_loaders", "batch 0.2", "batch 1.4", marks=long),
        case("reloading", "batch 1.2", "batch 2.1", marks=long),
        case("reloading", "batch 2.5", "batch 3.2", options={"every": 2}, marks=long),
        case("epoch_start", "batch 1.2", "validating 12.1"),
        case("plateau", "batch 1.2", "validating 18.0"),
        case("plateau", ("die", "batch 2.1"), marks=long),
        case("rate_finder", "batch 0.2", "batch 1.4"),
        case("best_model", "batch 2.0"),
        case("csv_log", "batch 1.1", ("die", "batch 2.1")),
        case("metric_objects", "batch 0.2", "validating 6.1"),
        case(
            *("averaging", "batch 0.2", "validating 6.1"),
            marks=pytest.mark.skipif(FRAMEWORKS != "frameworks", reason="WeightAveraging came with 2.6"),
        ),
        case("teacher", ("die", "batch 0.5"), "batch 1.3"),
        case("unfreezing", "batch 1.2", "batch 2.2", marks=long),
        case("accumulating", ("die", "batch 0.4"), "batch 1.2"),
        case("accumulating", ("die", "batch 0.4"), world=2, marks=long),
        case("path_hyperparameter", "batch 1.2"),
    ],
)
def test_a_resumed_run_is_the_undisturbed_run(train, folder, words, moments, world):
    assert_resumes_exactly(train, folder, words, moments, world)


def test_a_volume_with_no_rename_no_overwrite_and_no_delete_serves(train, folder):
    expected = train("plain", agent=False, world=1).ends(0)
    with object_store() as volume:
        words, more = ["plain", {"default_root_dir": f"{volume}/out"}], {"world": 1}
        runs = [train(*words, events={"batch 0.2": "pause"}, **more).paused("batch 0.2")]
        runs[0].tell(DRAIN).wait(lambda: any(volume.rglob("_hyperpod*")), "the claim").go("batch 0.2").ends(
            143
        )
        runs.append(train(*words, **more).ends(0))
    assert runs[0].lines("saw") + runs[1].lines(("saw", "weights")) == expected.lines(("saw", "weights"))
    assert (runs[1].verdicts, runs[1].risks) == ({"checked"}, {})


def test_a_plugin_that_saves_in_its_own_way_is_left_alone(train):
    run = train("own_plugin", world=1).ends(0)
    assert [("Uploading saves in a way" in text, safe) for text, safe in run.risks.items()] == [(True, False)]
    assert run.sent(rank_link.Loop) == []


def test_the_scripts_own_later_checkpoint_wins_and_an_older_warm_start_does_not(train, folder):
    train("in_background", {"max_epochs": 2, "default_root_dir": "old"}, world=1, agent=False).ends(0)
    os.rename(folder / "out/model.ckpt", folder / "warm.ckpt")
    train("in_background", world=1, events={"batch 0.2": "pause"}).drain_at("batch 0.2")
    second = train("in_background", {"max_epochs": 2}, world=1, env={"RESUME": "warm.ckpt"}).ends(0)
    assert second.lines("saw")[0].startswith("saw 0.3")
    third = train("in_background", world=1, env={"RESUME": "out/model.ckpt"}).ends(0)
    assert third.lines("saw")[0].startswith("saw 2.0")
    assert "which was written later" in third.said[0]
