"""Random preemptions, requeues and cancellations of a DDP job on a real Slurm.

Usage: make test-random-slurm ARGS="INTERRUPTIONS SEED"

Each job meets five at random instants: while it is pending, starts, trains or saves. A cancelled job must
stay so, and is submitted again with its run id. In the end each step must have been trained exactly once,
the weights must be those of an undisturbed stock job, and no process may be left.
"""

import collections
import concurrent.futures
import itertools
import random
import sys
import time

from tests.support.slurm.site import SHAPES, Site, result, steps, training
from tools.slurm.cluster import TRACKINGS
from tools.waiting import until

EACH_JOB = 5
CLUSTERS_AT_ONCE = 3
SETTINGS = list(itertools.product(TRACKINGS, SHAPES, (0, 20)))  # The last is the partition's grace time.


def expected():
    with Site() as site:
        site.hurry()
        job = site.submit(training("tasks", "loop.py"), stock=True)
        assert job.ends() == ("COMPLETED", 0)
        return steps(job.log), result(job.log)


def interrupt(site, jobs, submit, chance):
    """Returns what it has done."""
    job, kind = jobs[-1], chance.choice(["preemption", "requeue", "cancellation"])
    phase = chance.choices(["training", "starting", "pending"], [6, 3, kind == "cancellation"])[0]
    if phase != "pending":
        until(lambda: job.state.is_running, lambda: f"{job.state} to run:\n{job.log[-3000:]}", 120, 0.05)
    start = job.state.restarts
    if phase == "training":
        job.trains(start)
    time.sleep(chance.uniform(0, 3))  # This picks the instant.
    if kind == "cancellation":
        site.slurm("scancel", job.id)
        assert job.ends()[0] == "CANCELLED", job.log[-3000:]
        jobs.append(submit())
    else:
        site.preempt() if kind == "preemption" else site.slurm("scontrol", "requeue", job.id)
        until(
            lambda: job.state.restarts > start,
            lambda: f"{job.state} to be requeued:\n{job.log[-3000:]}",
            120,
            0.1,
        )
    return f"{kind} while {phase}"


def run_job(number, seed, count, wanted):
    tracking, shape, grace = SETTINGS[number % len(SETTINGS)]
    chance = random.Random(f"{seed}/{number}")
    with Site(tracking=tracking, grace=grace) as site:

        def submit():
            return site.submit(training(shape, "loop.py"), ours=["--run-id=sweep", "--checkpoint-every=1s"])

        jobs, done = [submit()], []
        try:
            done += (interrupt(site, jobs, submit, chance) for _ in range(count))
            site.hurry()
            assert jobs[-1].ends(300) == ("COMPLETED", 0), "the job was lost"
            log = "".join(job.log for job in jobs)
            assert (steps(log), result(log)) == wanted, "a step was lost, or the weights differ"
            assert log.count("published") == 1, "a line after an interrupted srun has run"
            assert {job.state.state for job in jobs[:-1]} <= {"CANCELLED"}, "a cancelled job came back"
            site.assert_nothing_is_left()
        except AssertionError as error:
            lines = [line for job in jobs for line in job.log.splitlines() if not line.startswith("step ")]
            print(
                f"FAILED job {number} ({tracking}, {shape}, grace {grace}s) after {done}: {error}",
                *lines,
                sep="\n",
            )
            return done, False
    print(f"job {number} ({tracking}, {shape}, grace {grace}s): {', '.join(done)}", flush=True)
    return done, True


def main(count=100, seed=1):
    wanted, counts = expected(), [min(EACH_JOB, count - done) for done in range(0, count, EACH_JOB)]
    with concurrent.futures.ThreadPoolExecutor(CLUSTERS_AT_ONCE) as pool:
        results = list(
            pool.map(lambda number: run_job(number, seed, counts[number], wanted), range(len(counts)))
        )
    for kind, number in sorted(collections.Counter(each for done, _ in results for each in done).items()):
        print(f"{number:4} {kind}")
    failed = sum(not is_right for _, is_right in results)
    print(f"seed {seed}: {failed} of {len(results)} jobs lost a step, were lost or left a process")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
