"""A pretrained language model is fine-tuned on two pods, and preempted twice, under each framework."""

import re
from pathlib import Path

import pytest

from tests.support.gang import complete, end_after, gang
from tests.support.ranks import lines, steps
from tools import models

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SCRIPTS = Path(__file__).parents[1] / "support/fine_tuning"
RESULTS = ("evaluated", "weights")


def preempted_in(step, victim, folder, *words):
    (hold := folder / f"hold step {step}").touch()
    with gang(folder, *words) as agents:
        agents[0].wait(lambda: step in steps(agents[0].log), f"step {step}", 600)
        agents[victim].terminate()
        agents[1 - victim].prints("this attempt cannot complete")
        hold.unlink()
        agents[victim].exit_code(300)
        assert end_after(agents, victim).startswith("saved step")
    return agents[0].log


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_distilgpt2_ends_with_the_weights_of_its_undisturbed_run(folder, framework):
    words = (SCRIPTS / f"with_{framework}.py", models.folder(models.DISTILGPT2))
    with gang(folder, *words, stock=True) as stock:
        for agent in stock:
            agent.wait(lambda agent=agent: agent.api.state() in ("completed", "faulted"), "the end", 600)
    expected = stock[0].log
    assert steps(expected) == list(range(1, 11)) and len(lines(expected, RESULTS)) == 3, stock[0].tail

    # An epoch has five steps, so each drain comes in the middle of one.
    log = preempted_in(2, 1, folder, *words) + preempted_in(7, 0, folder, *words)
    with gang(folder, *words) as agents:
        complete(agents)
    log += agents[0].log
    assert steps(log) == steps(expected)
    assert lines(log, RESULTS) == lines(expected, RESULTS)
    assert re.findall(r"resumed step \d+, (\w+)", log) == ["checked"] * 2
