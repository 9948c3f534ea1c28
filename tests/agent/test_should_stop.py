"""`should_stop`, and frameworks that no adapter knows. Neither needs torch."""

import contextlib

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import ForkServer, attempts

LOOP = """
import os, sys, time
from events import event
from hyperpod_graceful_rank import should_stop

for step in range(1, 7):
    event(f"step {step}")
    if should_stop():
        event("saving")
        os.write(1, f"stopped at {step}, {should_stop()}\\n".encode())
        sys.exit(143)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(ForkServer(tmp_path_factory.mktemp("server"), environment="agent")) as started:
        yield started


@pytest.fixture
def run(server, folder):
    (folder / "script.py").write_text(LOOP)
    with attempts(server, folder, folder / "script.py") as start:
        yield start


def test_ranks_that_are_steps_apart_stop_at_the_same_step_and_may_outlive_each_other(run):
    ranks = run(events={"0:step 2": "pause", "1:step 4": "pause", "0:saving": "pause"})
    ranks.paused("step 2", 1).paused("step 4", 1).request().go("step 2").paused("saving", 1).go("step 4")
    ranks.wait(lambda: "stopped" in ranks.log, "rank 1").tell(rank_link.Broken("rank 1 has exited"))
    assert ranks.go("saving").ends(143).lines("stopped") == ["stopped at 4, True"] * 2


def test_a_request_to_save_and_go_on_is_declined_and_the_loop_finishes(run):
    ranks = run(events={"step 2": "pause"}).paused("step 2")
    ranks.request(rank_link.SaveRequest("now", stop=False)).go("step 2").ends(0)
    assert [each.id for each in ranks.sent(rank_link.Declined)] == ["now", "now"]
    assert [each.state for each in ranks.sent(rank_link.Loop)].count("finished") == 2


def test_without_an_agent_it_never_says_stop(run):
    assert run(agent=False).ends(0).log == ""


@pytest.mark.parametrize(
    ("version", "why"),
    [
        ("6.0.0", "version 6.0.0 is not among 4.46 to 5.x"),
        ("5.99.0", "transformers 5.99.0 has no Trainer._maybe"),
    ],
)
def test_a_framework_that_has_changed_is_left_alone_with_a_warning(run, folder, version, why):
    (folder / "transformers").mkdir()
    (folder / "transformers/__init__.py").write_text(f"__version__ = {version!r}")
    (folder / "transformers/trainer.py").write_text("class Trainer:\n  def train(self): print('trained')")
    script = "import sys; sys.path.insert(0, '.'); import transformers.trainer as t; t.Trainer().train()"
    (folder / "script.py").write_text(script)
    ranks = run(world=1).ends(0)
    ranks.wait(lambda: ranks.risks, "the warning")
    assert ranks.log == "trained\n"
    assert [why in text for text in ranks.risks] == [True]
