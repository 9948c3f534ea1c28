"""`make test-random-failures`: ranks and nodes die at random instants under `checkpoint-on-failure`.

Each job suffers ten faults, and must end with the weights of its undisturbed run. Usage: [FAULTS] [SEED]
"""

import collections
import concurrent.futures
import itertools
import random
import re
import statistics
import sys
import time

from tests.support.failing_job import NAMED, OVER, FailingJob
from tests.support.torchrun_job import private_network

FAULTS_A_JOB, AT_ONCE = 10, 2
KINDS = ("ddp", "lora", "batchnorm", "hsdp1", "hsdp2")
FAULTS = ("a rank is killed", "a node is killed", "a node is frozen", "a rank is frozen")


def draw(number, chance):
    """Jobs take the frameworks and the kinds in turn, so that a short sweep has them all."""
    framework, kind = list(itertools.product(("transformers", "lightning"), KINDS))[number * 3 % 10]
    shape = (2, 2) if kind.startswith("hsdp") else chance.choice([(2, 1), (2, 1), (3, 1), (2, 2)])
    options = {"steps": 110, "pace": 0.01, "accumulate": chance.choice([1, 2, 3])}
    options |= {"evaluate": chance.choice([None, 5]), "save": chance.choice([None, 7, 7])}
    return framework, kind, options | {"state": chance.choice(["full", "sharded"])}, *shape


def strike(job, fault, rank):
    if fault.startswith("a rank"):
        getattr(job.process_of(rank), "kill" if fault.endswith("killed") else "suspend")()
    else:
        getattr(job.pod_of(rank), "kill" if fault.endswith("killed") else "freeze")()


def run_job(number, count, seed):
    """Returns whether the model is right, and for each fault its kind, the steps lost and two times."""
    chance, results = random.Random(f"{seed} {number}"), []
    framework, kind, options, nodes, ranks = config = draw(number, chance)
    with private_network() as network:
        job = FailingJob(network, framework, kind, options, nodes, ranks)
        expected = job.undisturbed_weights()
        job.start().wait(lambda: job.ended, "a step")
        for _ in range(count):
            fault, rank = chance.choices(FAULTS, (4, 3, 2, 1))[0], chance.randrange(nodes * ranks)
            time.sleep(chance.uniform(0, 0.5))
            strike(job, fault, rank)
            began = time.monotonic()
            job.says(NAMED)
            named = time.monotonic() - began
            job.says(OVER, 60)
            over, last, said = time.monotonic() - began, max(job.ended), re.search(f"{OVER}.*", job.log)[0]
            job.kill()
            job.start().wait(lambda: job.ended, "a step")
            results.append((fault, lost := last - min(job.ended) + 1, named, over))
            told = f"lost {lost}, in {over:.1f}s{said[:120] * bool(lost)}"
            print(f"job {number}: {fault} ({rank}) after step {last}: {told}", flush=True)
        is_right = job.weights() == expected
    print(f"job {number} {config}: {'the same weights' if is_right else 'A WRONG MODEL'}", flush=True)
    return is_right, results


def main(faults=200, seed=None):
    seed = random.randrange(10**6) if seed is None else seed
    print(f"seed {seed}", flush=True)
    counts = [min(FAULTS_A_JOB, faults - done) for done in range(0, faults, FAULTS_A_JOB)]
    with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool:
        jobs = list(pool.map(run_job, itertools.count(), counts, itertools.repeat(seed)))
    results = [each for _, found in jobs for each in found]
    for fault in FAULTS:
        if found := [each for each in results if each[0] == fault]:
            named, over = ([each[at] for each in found] for at in (2, 3))
            print(
                f"{fault}: {len(found)} times; named within {max(named):.1f}s; "
                f"saved in {statistics.median(over):.1f}s, at most {max(over):.1f}s"
            )
    lost, wrong = collections.Counter(each[1] for each in results), sum(not right for right, _ in jobs)
    print(f"steps lost: {dict(sorted(lost.items()))}; wrong models: {wrong} of {len(jobs)}")
    return bool(wrong) or lost[0] + lost[1] < 0.95 * faults


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
