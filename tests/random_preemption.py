"""`make test-preemption`: one Trainer run on two agents, terminated again and again at random moments.

Usage: python -m tests.random_preemption [TERMINATIONS [SEED]]
"""

import collections
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support.gang import complete, gang, preempt
from tests.support.ranks import SCRIPTS, lines, steps

SCRIPT = SCRIPTS / "with_transformers.py"
PACE = 0.03  # seconds added to each step, evaluation batch and save
OPTIONS = {
    "save_strategy": "steps",
    "save_steps": 4,
    "save_total_limit": 2,
    "eval_strategy": "steps",
    "eval_steps": 5,
    "lr_scheduler_type": "constant",  # so that the weights do not depend on max_steps
}
# What the log shows just before each kind of moment, and the most seconds to wait from there.
MOMENTS = {
    "start-up": (lambda log: True, 6.0),
    "entering the loop": (lambda log: "call 0" in log, 0.3),
    "anywhere": (steps, 1.0),
    "evaluation": (lambda log: lines(log, "evaluating"), PACE),
    "periodic save": (lambda log: any(step % 4 == 0 and step % 5 for step in steps(log)), PACE),
}


def terminate_once(folder, chance, moment):
    """Returns the first agent's log, and the seconds until all ranks had gone."""
    shown, most = MOMENTS[moment]
    with gang(folder, SCRIPT, {**OPTIONS, "max_steps": 10**6, "pace": PACE}) as agents:
        agents[0].wait(lambda: shown(agents[0].log), moment, 240)
        time.sleep(chance.uniform(0, most))
        began = time.monotonic()
        preempt(agents, chance.randrange(2))
        return agents[0].log, time.monotonic() - began


def finish(folder, last_step):
    with gang(folder, SCRIPT, {**OPTIONS, "max_steps": last_step}) as agents:
        complete(agents)
    return agents[0].log


def main(count=100, seed=None):
    seed = random.randrange(10**6) if seed is None else seed
    chance, done, tried, slowest = random.Random(seed), [], collections.Counter(), 0.0
    print(f"seed {seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            moment = list(MOMENTS)[number % len(MOMENTS)]
            log, seconds = terminate_once(Path(folder), chance, moment)
            done += steps(log)
            tried[moment] += 1
            slowest = max(slowest, seconds)
            print(f"{number + 1}: {moment}, after step {len(done)}, gone in {seconds:.1f}s", flush=True)
            assert done == list(range(1, len(done) + 1)), f"a step was lost or repeated:\n{log}"
        last = len(done) + 3
        log = finish(Path(folder), last)
        assert steps(log) == [last - 2, last - 1, last], log
    with tempfile.TemporaryDirectory() as folder:  # only now, or it could find the other's checkpoints
        undisturbed = finish(Path(folder), last)
    assert steps(undisturbed) == list(range(1, last + 1)), undisturbed
    assert lines(log, "weights") == lines(undisturbed, "weights"), "the weights differ"
    print(f"{count} terminations ({dict(tried)}), the slowest {slowest:.1f}s")
    print(f"each of {last} steps ran once, and the weights equal an undisturbed run's")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
