"""`make test-preemption`: a preempted run ends as its undisturbed run does, or has said why not.

For each framework, one run on two real agents is terminated again and again at random moments. Then seeded
random scripts are each drained or killed up to three times, with us and without.
FRAMEWORKS_ENVIRONMENT names the versions.
"""

import argparse
import collections
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.support.gang import complete, gang, preempt
from tests.support.random_scripts import FAULTS, Case, Runner
from tests.support.ranks import FRAMEWORKS, SCRIPTS, lines, steps

PACE = 0.03  # seconds added to each step, evaluation batch and save
OPTIONS = {
    "transformers": {
        "save_strategy": "steps",
        "save_steps": 4,
        "save_total_limit": 2,
        "eval_strategy": "steps",
        "eval_steps": 5,
        "lr_scheduler_type": "constant",  # so that the weights do not depend on max_steps
    },
    "lightning": {"max_epochs": -1, "periodic": {"every_n_train_steps": 4}},
}
# What the log shows just before each kind of moment, and the most seconds to wait from there.
MOMENTS = {
    "start-up": (lambda log: True, 6.0),
    "entering the loop": (lambda log: "call 0" in log or "All distributed processes registered" in log, 0.3),
    "anywhere": (steps, 1.0),
    "evaluation": (lambda log: evaluation_is_near(log), 2 * PACE),
    "periodic save": (lambda log: any(step % 4 == 0 and step % 5 for step in steps(log)), PACE),
}


def evaluation_is_near(log):
    """The Lightning script prints nothing as it evaluates, which it does after batch 5 of each epoch."""
    return lines(log, "evaluating") or any(line.endswith(".5") for line in lines(log, "batch"))


def terminate_once(folder, framework, chance, moment):
    """Returns the first agent's log, and the seconds until all ranks had gone."""
    shown, most = MOMENTS[moment]
    options = {**OPTIONS[framework], "max_steps": 10**6, "pace": PACE}
    with gang(folder, SCRIPTS / f"with_{framework}.py", options) as agents:
        agents[0].wait(lambda: shown(agents[0].log), moment, 240)
        time.sleep(chance.uniform(0, most))
        began = time.monotonic()
        preempt(agents, chance.randrange(2))
        return agents[0].log, time.monotonic() - began


def finish(folder, framework, last_step):
    with gang(
        folder, SCRIPTS / f"with_{framework}.py", {**OPTIONS[framework], "max_steps": last_step}
    ) as agents:
        complete(agents)
    return agents[0].log


def terminate_often(framework, count, seed):
    chance, done, tried, slowest = random.Random(seed), [], collections.Counter(), 0.0
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            moment = list(MOMENTS)[number % len(MOMENTS)]
            log, seconds = terminate_once(Path(folder), framework, chance, moment)
            done += steps(log)
            tried[moment] += 1
            slowest = max(slowest, seconds)
            print(f"{number + 1}: {moment}, after step {len(done)}, gone in {seconds:.1f}s", flush=True)
            assert done == list(range(1, len(done) + 1)), f"a step was lost or repeated:\n{log}"
        last = len(done) + 3
        log = finish(Path(folder), framework, last)
        assert steps(log) == [last - 2, last - 1, last], log
    with tempfile.TemporaryDirectory() as folder:  # only now, or it could find the other's checkpoints
        undisturbed = finish(Path(folder), framework, last)
    assert steps(undisturbed) == list(range(1, last + 1)), undisturbed
    assert lines(log, "weights") == lines(undisturbed, "weights"), "the weights differ"
    print(f"{framework}: {count} terminations ({dict(tried)}), the slowest {slowest:.1f}s")
    print(f"each of {last} steps ran once, and the weights equal an undisturbed run's")


def try_scripts(framework, seeds, shrink, loses_ranks):
    """Returns whether they all hold: none is a fault, and at most one in a hundred a false alarm."""
    tally, stock = collections.Counter(), collections.Counter()
    with contextlib.closing(Runner(framework)) as runner:
        for seed in seeds:
            verdict = runner.judge(case := runner.draw(seed, loses_ranks))
            if verdict.kind in FAULTS and shrink:
                verdict = runner.judge(case := runner.shrink(case))
            tally[verdict.kind] += 1
            stock[verdict.stock or "had nothing to resume"] += 1
            print(f"{framework} script {seed}: {verdict.kind} {verdict.why}", flush=True)
            if verdict.kind != "equal":
                print(f"    --case '{case}'", flush=True)
    print(f"{framework}: {len(seeds)} scripts {dict(tally)}; stock {dict(stock)}")
    return not any(tally[kind] for kind in FAULTS) and tally["false alarm"] <= len(seeds) / 100


def try_case(case):
    with contextlib.closing(Runner(case.framework)) as runner:
        verdict = runner.judge(case)
    print(f"{verdict.log}\n{verdict.kind} {verdict.why}; stock: {verdict.stock or 'nothing to resume'}")
    return verdict.kind in FAULTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=OPTIONS, help="default: both")
    parser.add_argument("--terminations", type=int, default=50, help="for each framework (default 50)")
    parser.add_argument("--scripts", type=int, default=200, help="for each framework (default 200)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="that of the first script")
    parser.add_argument(
        "--shrink", action="store_true", help="make each script that differs as small as can be"
    )
    parser.add_argument("--lose-ranks", action="store_true", help="kill ranks under checkpoint-on-failure")
    parser.add_argument("--case", type=json.loads, help="run only this script, and show its output")
    args = parser.parse_args()
    if args.case:
        return try_case(Case(**args.case))
    print(f"seed {args.seed}, environment {FRAMEWORKS}", flush=True)
    differences = 0
    for framework in [args.framework] if args.framework else OPTIONS:
        if args.scripts:
            differences += not try_scripts(
                framework, range(args.seed, args.seed + args.scripts), args.shrink, args.lose_ranks
            )
        if args.terminations:
            terminate_often(framework, args.terminations, args.seed)
    return differences > 0


if __name__ == "__main__":
    sys.exit(main())
