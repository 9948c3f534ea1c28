"""`make test-random`: SIGTERM at random moments of a real job's life, with each ending checked.

One run in three instead draws the worker's shape, and runs the stock agent beside ours.

Usage: python -m tests.random_termination [RUNS [FIRST_SEED]]
"""

import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from hyperpod_graceful_patch import waiting
from tests.support.agent import WORKER, Agent
from tests.support.closing import closing
from tests.support.shapes import SHAPES
from tests.support.worker_shapes import WORKER_SHAPES
from tools.waiting import until

STAGES = (
    *(f"--pre-train-script={WORKER}", "--pre-train-args=--name pre --finish"),
    *(f"--post-train-script={WORKER}", "--post-train-args=--name post --finish-on=end"),
)
MILESTONES = 7  # the launch, and each step of live()


def live(job, fails, reached, over):
    """Plays the operator: an attempt that is stopped or fails, then one that completes."""

    def after(condition):
        until(lambda: over.is_set() or condition(), "the next step", 120, 0.005)
        reached.append(time.monotonic())
        return not over.is_set()

    steps = [
        (lambda: job.api.state() == "ready", job.api.start),
        (lambda: job.api.state() == "faulted" if fails else job.log.count("training as") >= 3, job.stop),
        (lambda: job.api.state() == "ready", lambda: job.touch("go").api.start(faultCount=1)),
        (lambda: job.log.count("pre: training") == 2, lambda: None),
        (lambda: "post: training" in job.log, lambda: job.touch("end")),
        (lambda: job.api.state() == "completed", lambda: None),
    ]
    try:
        for condition, action in steps:
            if after(condition):
                action()
    except OSError:
        pass  # the agent has gone
    job.touch("end")


def allowed(log, fails):
    """The outcomes that the agent's and the workers' own lines leave room for."""
    attempts = log.count("to AgentState.RUNNING")
    if "post: finished" in log:
        return {"completed"}
    if attempts == 1 and fails and "rank 1: training" in log:
        # Until the agent has seen it, the worker may have died of our signal just before its own exit.
        return {"failed"} if "AgentState.FAULTED" in log else {"failed", "interrupted"}
    return {"interrupted"} if attempts else {"idle"}


def beside_stock(seed):
    """The rule: a rank that saves on stock saves with us, and only finished work exits 0."""
    chance = random.Random(seed)
    shape, launch = chance.choice(list(WORKER_SHAPES)), chance.choice([None, SHAPES["tee"]])
    (words, ranks), delay = WORKER_SHAPES[shape], chance.uniform(0, 0.5)
    work = chance.choice([["--save=0.2"], ["--save=0.2", "--exit=143"], [], ["--finish"]])
    saved = []
    for stock in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            job = Agent(folder, *words, WORKER, *work, ranks=1, shape=launch, stock=stock)
            try:
                job.start().prints(": training", ranks)
                time.sleep(delay)  # the random moment itself
                code = job.terminate().exit_code()
                if stock:  # a rank can outlive the stock agent, and is given the time that a save takes
                    waiting.until(lambda job=job: not job.processes(), time.monotonic() + 1, 0.1)
                saved.append(job.log.count(": saved after"))
                if not stock:
                    job.ends(*(("completed", 0) if code == 0 else ("interrupted", 143)))
                    assert code or work == ["--finish"], job.tail
                    assert saved[1] == (ranks if "--save=0.2" in work else 0) >= saved[0], job.tail
            except AssertionError as error:
                print(f"seed {seed}, {shape} {work}, stock={stock}, after {delay:.3f}s: {error}", flush=True)
                return "WRONG"
            finally:
                job.close()
    return "saved, unlike stock" if saved[1] > saved[0] else "as many saves as stock"


def one_run(seed):
    if seed % 3 == 2:
        return beside_stock(seed)
    chance = random.Random(seed)
    fails, shape = chance.random() < 0.5, chance.choice([None, SHAPES["tee"], SHAPES["sleep"]])
    milestone = 0 if chance.random() < 0.3 else chance.randrange(1, MILESTONES)
    delay = chance.uniform(0, 3 if milestone == 0 else chance.choice([0.02, 0.3, 0.6]))
    work = ["--fail=3", "--first-attempt-only"] if fails else ["--finish-on=go"]
    with tempfile.TemporaryDirectory() as folder:
        job = Agent(
            folder, "--tee=3", f"--log_dir={folder}/logs", *STAGES, WORKER, "--save=0.2", *work, shape=shape
        )
        reached, over = [], threading.Event()
        operator = threading.Thread(target=live, args=(job, fails, reached, over))
        operator.start()
        try:
            until(lambda: len(reached) >= milestone, "the milestone", 120, 0.001)
            time.sleep(delay)  # the random moment itself
            job.terminate()
            over.set()
            code = job.exit_code(20)
            if code == -15 and not job.log:
                return "died while `run` itself was starting"
            outcome = closing(job.log)[0]
            assert outcome in allowed(job.log, fails), job.tail
            job.ends(outcome, {"failed": 3, "interrupted": 143}.get(outcome, 0))
            return outcome
        except AssertionError as error:
            print(f"seed {seed}, milestone {milestone} + {delay:.3f}s, shape {shape!r}: {error}", flush=True)
            return "WRONG"
        finally:
            over.set()
            operator.join()
            job.close()


def main(runs=300, first_seed=0):
    with ThreadPoolExecutor(3) as threads:
        results = Counter(threads.map(one_run, range(first_seed, first_seed + runs)))
    print(dict(results))
    return int("WRONG" in results)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
