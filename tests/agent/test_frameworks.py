"""Scripts that know nothing of us, preempted under real agents."""

import json

import pytest

from tests.support.gang import SAVING, complete, end_after, gang, preempt
from tests.support.ranks import SCRIPTS, attempts, lines, steps, undisturbed
from tools.toolchain import ROOT

TRANSFORMERS = SCRIPTS / "with_transformers.py"


def preempted_at(folder, event, victim, *words, ranks):
    """The pause only makes sure that the run does not end first. The drain finds the ranks around it."""
    go = folder / f"go {event}"
    env = {"EVENTS": json.dumps({event: "pause"}), "GO": str(folder)}
    with gang(folder, *words, ranks=ranks, env=env) as agents:
        agents[0].wait(lambda: f"paused at {event}" in agents[0].log, event, 240)
        agents[victim].terminate()
        agents[1 - victim].prints("this attempt cannot complete")
        go.touch()
        return agents[0], end_after(agents, victim)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_two_pods_of_two_ranks_are_preempted_twice_and_end_with_identical_weights(server, folder):
    options = {"max_steps": 18, "save_strategy": "steps", "save_steps": 4, "save_total_limit": 2}
    options |= {"eval_strategy": "steps", "eval_steps": 5, "handler": True, "pace": 0.05}
    with attempts(server, folder, TRANSFORMERS) as train:
        expected = undisturbed(train, folder, options, world=4).log

    logs = []
    for event, victim in (("substep 2", 1), ("evaluating 10 batch 1", 0)):
        first, detail = preempted_at(folder, event, victim, TRANSFORMERS, options, ranks=2)
        last = steps(first.log)[-1]
        assert detail.startswith(f"saved step {last} to {folder}/out/checkpoint-{last}")
        logs.append(first.log)
    with gang(folder, TRANSFORMERS, options, ranks=2) as agents:
        complete(agents)
    log = "".join([*logs, agents[0].log])

    assert steps(log) == list(range(1, 19))
    assert [log.count(text) for text in ("after train", "finally ran", "atexit ran")] == [1, 3, 3]
    assert [log.count(text) for text in ("resuming from step", "own handler", "not protected")] == [2, 0, 0]
    assert lines(log, ("evaluated", "weights")) == lines(expected, ("evaluated", "weights"))


@pytest.mark.long
@pytest.mark.parametrize(("name", "unit"), [("ddp", 4), ("with_lightning", 1)])
def test_the_example_runs_each_step_once_across_a_preemption(folder, name, unit):
    """An example is told its length in epochs or in steps, and `unit` is the steps in one of those."""
    example = (ROOT / f"examples/preemption/{name}.py", folder / "saved")
    with gang(folder, *example, 10_000_000) as first:
        first[0].wait(lambda: "step 3\n" in first[0].log, "three steps", 180)
        preempt(first, victim=1)
    last = steps(first[0].log)[-1]
    length = last // unit + 3
    with gang(folder, *example, length) as second:
        complete(second)
    assert steps(second[0].log) == list(range(last + 1, length * unit + 1))


@pytest.mark.long
def test_a_save_that_outlasts_the_deadline_is_a_timeout_and_the_one_before_is_resumed(folder):
    options = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    env = {"EVENTS": json.dumps({"1:saving 4": "pause"}), "GO": str(folder)}
    run = (*SAVING, "--drain-timeout", "3s")
    with gang(folder, TRANSFORMERS, options, pods=1, ranks=2, run=run, env=env) as (first,):
        first.wait(lambda: "paused at" in first.log, "the save", 180)
        assert "nothing was saved" in first.terminate().ends("timed-out", 124)
    with gang(folder, TRANSFORMERS, options, pods=1, ranks=2) as second:
        complete(second)
    assert steps(second[0].log) == [3, 4, 5, 6, 7, 8]
