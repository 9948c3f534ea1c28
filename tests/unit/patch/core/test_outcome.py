import itertools
import random
import signal
from collections import Counter

import pytest

from hyperpod_graceful_patch.core.attempt import POST_TRAIN, PRE_TRAIN, TRAIN, Event, Fault, Start
from hyperpod_graceful_patch.core.history import History
from hyperpod_graceful_patch.core.outcome import decide
from hyperpod_graceful_patch.core.worker import Worker, WorkerState
from hyperpod_graceful_patch.protocol.sidecar_link import Notice

TERM, KILL = int(signal.SIGTERM), int(signal.SIGKILL)


def training(ranks=2, last_stage=True):
    history = History()
    history.started(Start(0, 2, 1), now=100)
    history.spawned(TRAIN, last_stage, [Worker(rank, 50 + rank) for rank in range(ranks)])
    return history, history.current.workers


def result(history):
    outcome = decide(history.latest)
    return outcome.name, outcome.exit


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *((code, ("interrupted", 143)) for code in (0, 143, -TERM)),
        (1, ("failed", 1)),
        (130, ("failed", 130)),
        (-KILL, ("failed", 137)),
        (-40, ("failed", 168)),
    ],
)
def test_how_a_worker_answers_our_signal(code, expected):
    history, (worker,) = training(1)
    history.terminated("SIGTERM")
    worker.signalled(TERM)
    history.exited(worker, code)
    assert result(history) == expected


def test_143_is_a_failure_if_we_sent_no_signal():
    history, (worker,) = training(1)
    history.exited(worker, 143)
    assert result(history) == ("failed", 143)


def test_the_first_worker_to_fail_gives_the_code_and_outranks_a_timeout():
    history, workers = training(3)
    history.exited(workers[2], 3)
    history.exited(workers[0], 1)
    workers[1].enter(WorkerState.MISSED_DEADLINE)
    assert decide(history.latest).detail == "rank 5 exited with code 3"


def test_a_start_whose_workers_never_came_is_interrupted_not_idle():
    history, workers = training()
    for worker in workers:
        history.exited(worker, 0)
    history.stopped()
    assert result(history) == ("completed", 0)
    history.started(Start(1, 2, 1), now=200)
    assert result(history) == ("interrupted", 143)


def test_a_thousand_late_workers_still_fit_the_termination_message():
    history, workers = training(1000)
    for worker in workers:
        worker.enter(WorkerState.MISSED_DEADLINE)
    assert len(decide(history.latest).detail) < 400


@pytest.mark.parametrize(
    ("key", "age", "taken"),
    [
        ("0/2", 0.1, True),
        ("*", 0.1, True),
        ("1/2", 0.1, False),  # another attempt
        ("0/3", 0.1, False),  # the same number before a resize
        ("0/2", 31, False),  # expired
    ],
)
def test_which_notices_are_taken(key, age, taken):
    history, workers = training()
    history.current.began -= 100
    assert (history.is_current(Notice(key, "a peer", 0, age)) and history.notified("a peer")) == taken
    assert not (taken and history.notified("a peer"))  # never twice
    for worker in workers:
        history.exited(worker, 0)
    assert result(history) == (("interrupted", 143) if taken else ("completed", 0))


@pytest.mark.parametrize(("seconds_before", "expected"), [(0.1, "interrupted"), (5, "failed")])
def test_a_worker_may_die_of_sigterm_a_moment_before_the_parent_gets_it(seconds_before, expected):
    history, (worker,) = training(1)
    history.exited(worker, -TERM)
    worker.exited_at -= seconds_before
    history.terminated("SIGTERM")
    assert result(history) == (expected, 143)


def test_a_notice_counts_until_completed_has_been_reported():
    for reported in (False, True):
        history, (worker,) = training(1)
        history.exited(worker, 0)
        if reported:
            history.record(Event.COMPLETED)
        assert history.notified("a peer") != reported


class World:
    """Drives a History as the agent could, and keeps its own plain account of the truth."""

    def __init__(self, stages, ranks):
        self.history, self.stages, self.ranks = History(itertools.count(step=10).__next__), stages, ranks
        self.attempts, self.open = 0, False
        self.done, self.spoiled, self.failure = 0, False, None  # of the latest attempt

    @property
    def running(self):
        return self.history.current.running

    @property
    def whole(self):
        return self.done == len(self.stages) and not self.spoiled and self.failure is None

    def start(self, _):
        if not self.open:
            self.history.started(Start(self.attempts), now=0)
            self.attempts, self.open = self.attempts + 1, True
            self.done, self.spoiled, self.failure = 0, False, None

    def spawn(self, _):
        if self.open and not (self.running or self.spoiled or self.failure) and self.done < len(self.stages):
            stage = self.stages[self.done]
            workers = [Worker(rank, rank) for rank in range(self.ranks if stage == TRAIN else 1)]
            self.history.spawned(stage, stage == self.stages[-1], workers)

    def exit(self, code):
        if self.running:
            worker = self.running[0]
            excused = any(code in (-number, 128 + number) for number in worker.signals)
            excused |= code == 143 and bool(worker.signals)
            if code in (143, -TERM) and Event.TERMINATED in self.history.current.times:
                excused = self.spoiled = True  # The signal may have gone to every process.
            if code and not excused and self.failure in (None, "fault"):
                self.failure = code
            self.history.exited(worker, code)
            self.done += not self.running and not self.spoiled and self.failure is None

    def fault(self, _):
        if self.open and not self.history.current.abort_reason:
            self.history.faulted(Fault("the host", "a fault"))
            self.failure = self.failure or "fault"

    def notice(self, _):
        self.spoiled |= self.history.notified("a peer")

    def stop(self, code):
        if self.open:
            self.history.current.interrupt("/stop")
            self.history.stopped()
            self.spoiled, self.open = self.spoiled or not self.whole, False
            self.signal_all(KILL)
            while self.running:
                self.exit(code if code == 0 else -KILL)

    def signal_all(self, number):
        for worker in self.running:
            worker.signalled(number)
            self.spoiled = True

    def drain(self, answers):
        """Returns whether a worker outlasted the deadline."""
        self.history.terminated("SIGTERM")
        if self.history.current.stage != POST_TRAIN:
            self.signal_all(TERM)
        for code in answers:
            self.exit(code)
        missed_deadline = self.running
        for worker in missed_deadline:
            worker.enter(WorkerState.MISSED_DEADLINE)
            self.history.exited(worker, -KILL)
        return bool(missed_deadline)


CODES = [0] * 12 + [1, 3, 143, -TERM, -KILL]
ACTIONS = ["start", *["spawn", "exit", "exit"] * 6, "fault", "notice", "stop"]
STAGES = [[TRAIN], [PRE_TRAIN, TRAIN], [TRAIN, POST_TRAIN], [PRE_TRAIN, TRAIN, POST_TRAIN]]


def test_no_history_with_failed_or_unfinished_work_gives_exit_zero():
    outcomes = Counter()
    for seed in range(10_000):
        chance = random.Random(seed)
        world = World(chance.choice(STAGES), chance.randint(1, 3))
        for _ in range(chance.randrange(80)):
            getattr(world, chance.choice(ACTIONS))(chance.choice(CODES))
        missed_deadline = world.drain(chance.choices(CODES, k=chance.randrange(4)))
        outcome, code = result(world.history)
        outcomes[outcome] += 1
        assert (code == 0) == (not world.attempts or (world.whole and not missed_deadline)), seed
        assert (outcome == "idle") == (not world.attempts), seed
        assert (outcome == "failed") == (world.failure is not None), seed
        assert (outcome == "timed-out") == (missed_deadline and world.failure is None), seed
        if isinstance(world.failure, int):
            assert code == (world.failure if world.failure > 0 else 128 - world.failure), seed
    assert len(outcomes) == 5
    assert min(outcomes.values()) > 100  # or the histories are too tame to mean much
