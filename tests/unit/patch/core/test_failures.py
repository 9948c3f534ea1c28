import json
import signal
from dataclasses import replace

import pytest

from hyperpod_graceful_patch.config import PatchConfig
from hyperpod_graceful_patch.core import protection
from hyperpod_graceful_patch.core.attempt import TRAIN, Event, Start
from hyperpod_graceful_patch.core.history import History
from hyperpod_graceful_patch.core.outcome import decide
from hyperpod_graceful_patch.core.report import attempt_report, record_bytes
from hyperpod_graceful_patch.core.worker import Worker, WorkerState
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.rank_link import Raised
from hyperpod_graceful_patch.protocol.records import Checkpoint, Failure, OutcomeRecord
from hyperpod_graceful_patch.protocol.sidecar_link import Notice
from hyperpod_graceful_patch.rank.exceptions import headline

CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1"


class Pod:
    def __init__(self):
        self.now = 100.0
        self.history = History(lambda: self.now)
        self.history.started(Start(0, 2, 1), now=5000)
        self.history.spawned(TRAIN, True, [Worker(rank, rank) for rank in range(2)])
        self.attempt = self.history.current

    def at(self, now):
        self.now = now
        return self.history

    def fails(self, local_rank, now, message=None, code=1):
        worker = self.attempt.workers[local_rank]
        worker.raised = message and Raised(None, message.partition(":")[0], message, (), now)
        self.at(now).exited(worker, code)
        return worker

    @property
    def outcome(self):
        return decide(self.attempt)


@pytest.mark.parametrize(
    ("message", "effect"),
    [
        (CLOSED, True),
        (
            "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv",
            True,
        ),
        ("DistBackendError: NCCL communicator was aborted on rank 3", True),
        ("DistBackendError: NCCL error: remote process exited or there was a network error", True),
        ("DistNetworkError: failed to recv, got 0 bytes", True),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),  # of a bucket, say
        ("TimeoutError: the read timed out", False),
        ("DistBackendError: NCCL error: unhandled cuda error, out of memory", False),
    ],
)
def test_a_lost_or_silent_peer_is_an_effect_and_a_later_cause_comes_first(message, effect):
    pod = Pod()
    pod.fails(0, 110, message)
    pod.fails(1, 111, "KeyError: 'lr'")
    assert pod.outcome.detail == ("rank 3 raised KeyError: 'lr'" if effect else f"rank 2 raised {message}")


@pytest.mark.parametrize(
    ("noticed_at", "message", "code", "expected"),
    [
        (109, CLOSED, 1, "interrupted"),
        (109, None, -signal.SIGABRT, "interrupted"),
        (111.9, CLOSED, 1, "interrupted"),
        (113, CLOSED, 1, "failed"),
        (109, "OSError: no space left on device", 1, "failed"),
        (109, None, 7, "failed"),
    ],
)
def test_only_losing_a_terminated_pod_is_no_failure(noticed_at, message, code, expected):
    pod = Pod()
    pod.fails(0, 110, message, code)
    pod.at(noticed_at).notified("the termination of pod b")
    assert pod.outcome.name == expected
    assert ("pod b" in pod.outcome.detail) == (expected == "interrupted")


def test_losing_a_pod_whose_rank_had_failed_is_a_failure_even_if_that_pod_then_goes():
    pod = Pod()
    pod.fails(0, 110, CLOSED)
    pod.attempt.job_failure = Failure("exception", "raised OSError", "OSError: x", "b", 0, 9, rank=1)
    pod.at(110.5).notified("the termination of pod b")
    assert pod.outcome.detail.startswith("rank 1 on b failed first: OSError: x; then rank 2 raised")


@pytest.mark.parametrize(
    ("message", "code", "kind"),
    [
        (None, -9, "oom"),
        ("RuntimeError: DataLoader worker is killed by signal: Killed.", 1, "oom"),
        (None, 3, "exit"),
    ],
)
def test_an_oom_kill_is_named_only_for_the_worker_that_it_ended(message, code, kind):
    pod = Pod()
    pod.fails(0, 110, message, code).oom_killed = True
    failure = attempt_report(pod.attempt, "a").failure
    assert (failure.kind, failure.at, failure.elapsed) == (kind, 5010, 10)
    assert ("OOM" in pod.outcome.detail) == (kind == "oom")


@pytest.mark.parametrize(
    ("second", "rank", "effect"), [("train.py", 3, False), ("/torch/autograd/graph.py", 2, True)]
)
def test_at_the_deadline_a_rank_that_waits_in_a_collective_is_only_an_effect(second, rank, effect):
    pod = Pod()
    pod.history.record(Event.DRAIN_BEGAN)
    for local_rank, file in enumerate(["/torch/distributed/distributed_c10d.py", second]):
        worker = pod.fails(local_rank, 110, code=-signal.SIGKILL)
        worker.enter(WorkerState.MISSED_DEADLINE)
        worker.last_lines = ('File "train.py"', f'File "{file}", line 1')
    failure = attempt_report(pod.attempt, "a").failure
    assert (failure.kind, failure.rank, failure.is_secondary) == ("deadline", rank, effect)


def test_workers_that_a_users_hook_has_just_ended_are_interrupted():
    pod = Pod()
    pod.fails(0, 110, code=0)
    pod.fails(1, 110, code=-signal.SIGTERM)
    assert pod.at(110.9).pod_going("its termination")
    assert pod.outcome.name == "interrupted"


@pytest.mark.parametrize(("age", "taken"), [(1, True), (11, False)])
def test_a_notice_with_an_age_needs_no_agreement_of_clocks(age, taken):
    assert Pod().at(110).is_current(Notice("0/2", "a peer", at=1, age=age)) == taken


@pytest.mark.parametrize(("ran_to_end", "name"), [(True, "completed"), (False, "interrupted")])
def test_ranks_that_were_asked_to_save_complete_only_by_reaching_their_last_step(ran_to_end, name):
    pod = Pod()
    pod.history.terminated("SIGTERM")
    for rank in range(2):
        worker = pod.fails(rank, 110, code=0)
        worker.enter(WorkerState.RAN_TO_END if ran_to_end else WorkerState.ASKED_TO_SAVE)
    assert pod.outcome.name == name


def test_the_record_fits_the_termination_message_and_keeps_the_last_lines():
    pod = Pod()
    lines = tuple(f"{number} {'é' * 290}" for number in range(20))
    pod.fails(0, 110).raised = Raised(13, "OSError", "OSError: " + "é" * 290, lines, 110)
    pod.attempt.progress.checkpoints = [Checkpoint(step, "/" + "p" * 200, 1) for step in range(5)]
    pod.history.record(Event.ENDED)
    text = record_bytes(
        OutcomeRecord("failed", 1, 0, pod.outcome.detail, report=attempt_report(pod.attempt, "a"))
    )
    report = codec.decode(OutcomeRecord, text).report
    assert len(text) <= 4096
    assert (report.failure.lines[-1], report.checkpoints[-1].step) == (lines[-1], 4)
    assert json.loads(text)["detail"].startswith("rank 13 raised OSError: é")


def test_a_childs_traceback_in_a_message_gives_way_to_its_last_line():
    wrapped = (
        "Caught KeyError in worker 0.\nOriginal Traceback (most recent call last):\n  File x\nKeyError: 3\n"
    )
    assert headline(KeyError()) == "KeyError"
    assert headline(RuntimeError(wrapped)) == "KeyError: 3"


@pytest.mark.parametrize(
    ("change", "handles", "imported", "protected", "words"),
    [
        ({}, False, [], False, "Save on SIGTERM"),
        ({}, False, ["transformers"], False, "Set hyperpod-graceful/checkpoint: auto"),
        ({}, True, ["lightning"], False, "Lightning's own handler"),
        ({}, True, [], True, "hyperpod-graceful/gang"),
        ({"checkpoint": True}, False, [], False, "should_save"),
    ],
)
def test_what_the_early_warning_advises(change, handles, imported, protected, words):
    found = protection.outside_loop(replace(PatchConfig.read({}), **change), handles, imported, 2, [])
    assert (found.protected, words in found.warnings[0]) == (protected, True)


def test_a_save_that_the_drain_has_no_time_for_is_a_risk():
    assert protection.slow_save(300, 300) is None
    assert "300s" in protection.slow_save(301, 300).text
