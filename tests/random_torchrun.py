"""`make test-random-torchrun`: SIGTERM to random pods of torchrun jobs, at random moments.

No job may lose a step, hang or exit 0 unfinished, and each must end with the weights of stock torchrun.

Usage: python -m tests.random_torchrun [TERMINATIONS [FIRST_SEED]]
"""

import contextlib
import functools
import itertools
import random
import signal
import sys
import time
from collections import Counter

from hyperpod_graceful_patch.processes import proc
from tests.support.closing import closing
from tests.support.ranks import lines
from tests.support.torchrun_job import RENDEZVOUS, TorchrunJob, private_network
from tools.waiting import until

LAST_STEP, MOST_TERMINATIONS_OF_A_JOB, PATIENCE = 60, 5, 600
OPTIONS = {"max_steps": LAST_STEP, "pace": 0.05}
SIZES = [(1, 2), (2, 1), (2, 1), (2, 2)]  # nodes, and ranks on each
SHAPES = ["TRAIN && echo published", "TRAIN 2>&1 | tee -a tee.log; echo published"]


def wait(job, condition, what):
    until(condition, lambda: f"{what}:\n" + "\n-----\n".join(pod.log[-3000:] for pod in job.pods), PATIENCE)


@functools.cache
def stock(nodes, ranks):
    """The weights of an undisturbed run, and the seconds that it took to its first step."""
    with private_network() as network:
        began, job = time.monotonic(), TorchrunJob(network, OPTIONS, nodes, ranks, stock=True)
        wait(job, lambda: job.steps, "stock's first step")
        seconds = time.monotonic() - began
        wait(job, lambda: not any(pod.running for pod in job.pods), "stock's end")
        (weights,) = lines(job.log, "weights ")
    return weights, seconds


def has_begun(pod):
    """The kernel drops a signal to PID 1 that comes before its handler, in a container's first moment."""
    with contextlib.suppress(IndexError):
        process = proc.find(pod.first.pid)
        return process and process.catches(signal.SIGTERM)
    return False


def terminate_at_random(job, chance, start_seconds):
    """Returns when the terminations came, and how many there were. The job is whole again afterwards."""
    done, moment = len(job.steps), chance.choice(["starting", "training", "training"])
    wait(job, lambda: all(map(has_begun, job.pods)), "the pods' start")
    if moment == "training":
        wait(job, lambda: len(job.steps) > done or not all(pod.running for pod in job.pods), "a new step")
    time.sleep(chance.uniform(0, start_seconds if moment == "starting" else 0.5))  # the random moment itself
    if len(job.steps) > LAST_STEP - 10:
        return moment, 0

    assert all(pod.running for pod in job.pods), f"a pod that was left alone has exited:\n{job.log[-6000:]}"
    victims = chance.sample(range(len(job.pods)), len(job.pods) if chance.random() < 0.2 else 1)
    for index in victims:
        job.pods[index].terminate()
    for index in victims:
        pod = job.pods[index]
        assert (pod.exit_code(), closing(pod.log)[0]) in [(143, "interrupted"), (143, "idle")], pod.log[
            -4000:
        ]
        assert not lines(pod.log, "published"), pod.log[-4000:]
        job.replace(index)
    return moment, len(victims)


def one_job(seed, most, counts):
    chance = random.Random(seed)
    (nodes, ranks), rendezvous, shape = map(chance.choice, (SIZES, list(RENDEZVOUS), SHAPES))
    print(f"seed {seed}: {nodes} x {ranks} ranks, {rendezvous}, {shape}", flush=True)
    weights, start_seconds = stock(nodes, ranks)
    with private_network() as network:
        job = TorchrunJob(network, OPTIONS, nodes, ranks, rendezvous, shape)
        for _ in range(min(most, MOST_TERMINATIONS_OF_A_JOB)):
            moment, count = terminate_at_random(job, chance, start_seconds)
            counts[f"while {moment}"] += count
            if not count:
                break
        wait(job, lambda: not any(pod.running for pod in job.pods), "the end")
        for pod in job.pods:
            assert (pod.exit_code(), closing(pod.log)[0]) == (0, "completed"), pod.log[-4000:]
        assert job.steps == list(range(1, LAST_STEP + 1)), f"the steps were {job.steps}"
        assert lines(job.log, "weights ") == [weights], "the weights are not those of stock torchrun"
        assert len(lines(job.log, "published")) == nodes, (
            "the code after torchrun did not run once on each node"
        )


def main(terminations=100, first_seed=0):
    counts, wrong = Counter(), []
    for seed in itertools.count(first_seed):
        if (left := terminations - counts.total() - len(wrong)) <= 0:
            break
        try:
            one_job(seed, left, counts)
        except AssertionError as error:
            print(f"seed {seed} is WRONG: {error}", flush=True)
            wrong.append(seed)
    print(f"{counts.total()} terminations {dict(counts)}; wrong seeds: {wrong or 'none'}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
