import signal

import pytest

from hyperpod_graceful.cli import rehearse
from hyperpod_graceful.cli.main import main
from hyperpod_graceful.rehearsal.result import Result
from hyperpod_graceful_patch import variables


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("--resume --stock", "--resume cannot count steps under --stock"),
        ("--compare --stock", "--compare cannot count steps under --stock"),
        ("--nodes 2 --stock", "--nodes cannot count steps under --stock"),
        ("--compare --checkpoint off", "cannot go with --checkpoint off"),
        ("--compare --after 5s", "use --at-step in place of --after"),
        ("--resume --steps 3", "go with --compare"),
        ("--kill-rank 0 --stock", "--kill-rank cannot count steps under --stock"),
        ("--kill-rank 0 --checkpoint off", "cannot go with --checkpoint off"),
        ("--kill-rank 0 --steps 3", "go with --compare"),
        ("--at-step 3", "go with --compare"),
    ],
)
def test_options_that_contradict_each_other_are_refused_before_anything_runs(words, error, capsys, tmp_path):
    assert main(["rehearse", *words.split(), "--", "touch", str(tmp_path / "ran")]) == 2
    assert error in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("flag", ["--nodes", "--at-step", "--steps"])
@pytest.mark.parametrize("value", ["0", "-1", "1.5", "two", "", "²", "9" * 5000], ids=lambda value: value[:5])
def test_a_count_must_be_a_whole_number(flag, value, capsys):
    with pytest.raises(SystemExit):
        main(["rehearse", "--compare", f"{flag}={value}", "--", "true"])
    assert "expected a whole number from 1 to" in capsys.readouterr().err


def test_each_rehearsal_gives_its_nodes_a_link_secret_of_its_own_and_the_stay_timeout(monkeypatch):
    plans = []
    monkeypatch.setattr(rehearse, "evict_and_resume", lambda plan, *_: plans.append(plan) or Result(True))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for _ in range(2):
        assert main(["rehearse", "--nodes=2", "--run-id=llama", "--stay-timeout=2m", "--", "true"]) == 0
    first, second = (plan.environ for plan in plans)
    assert first[variables.LINK_SECRET] != second[variables.LINK_SECRET]
    assert first[variables.STAY_TIMEOUT] == "120"
