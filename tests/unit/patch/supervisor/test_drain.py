"""One pod, from its termination to its outcome."""

import os
import signal
import time

import pytest

from hyperpod_graceful_patch.core.attempt import POST_TRAIN
from hyperpod_graceful_patch.protocol import pod_files
from hyperpod_graceful_patch.protocol.rank_link import Declined, Loop, Raised, Saved, SaveRequest
from hyperpod_graceful_patch.protocol.records import Checkpoint
from tests.support.fake_pod import IGNORES, OBEYS, SAVES, Rank, soon

DRAIN = SaveRequest("drain", stop=True)
SAVED = Saved(Checkpoint(7, "/out/checkpoint-7", 0.1, reason="drain"), ("drain",))


def raised(message):
    return Raised(0, message.partition(":")[0], message, (), time.monotonic())


def test_a_pod_that_never_trained_is_idle(pod):
    assert pod().terminate().ends() == ("idle", 0, "no training had started")


def test_workers_that_had_finished_have_completed(pod):
    done = pod().begin(OBEYS, OBEYS).exits(0, 0).exits(1, 0)
    assert done.terminate().ends() == ("completed", 0, "2 of 2 workers finished")
    assert (done.record.training, done.record.report.preempted) == (None, False)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_that_exit_zero_on_the_signal_are_interrupted(pod, number):
    going = pod(drain_signal=number).begin(SAVES, SAVES).terminate()
    assert going.ends() == ("interrupted", 143, f"2 of 2 workers exited after {number.name}")
    record = going.record
    assert (record.cause, record.training, record.handled) == ("SIGTERM", "0/1", True)
    assert (record.report.preempted, record.report.outcome) == (True, "interrupted")
    assert (going.calls, going.state.state) == (["before_drain", "after_drain"], "ended")


def test_workers_with_no_handler_are_counted(pod):
    going = pod().begin(OBEYS, SAVES).terminate()
    assert going.ends()[2] == "1 of 2 workers had no handler for SIGTERM and died of it, saving nothing"
    assert going.record.handled is False


def test_a_failed_save_gives_its_code_once_the_others_have_saved(pod):
    going = pod().begin(f"trap 'exit 7' TERM; {OBEYS}", IGNORES).terminate()
    soon(lambda: going.attempt.workers[0].code)
    assert going.exits(1, 0).ends() == ("failed", 7, "rank 0 exited with code 7")
    assert going.attempt.workers[1].code == 0


def test_a_worker_that_outlasts_the_deadline_is_killed_and_named(pod):
    going = pod(drain_timeout=0.1).begin(SAVES, IGNORES).terminate()
    assert going.ends() == (
        "timed-out",
        124,
        f"killed at the deadline: rank 1 (pid {going.processes[1].pid})",
    )
    assert going.offspring() == []


def test_the_deadline_counts_from_when_the_pod_began_to_go(pod):
    going = pod(drain_timeout=600).begin(IGNORES)
    mark = going.folder / pod_files.POD_GOING
    mark.touch()
    os.utime(mark, (0, time.time() - 600))
    assert going.terminate().ends()[0] == "timed-out"


def test_what_a_worker_left_running_is_waited_for(pod):
    upload = "(until [ -e go ]; do sleep 0.01; done; sleep 0.1; touch uploaded) &"
    done = pod().begin(f"{upload} {OBEYS}").exits(0, 0).terminate()
    soon(lambda: done.calls)
    (done.folder / "go").touch()
    assert done.ends()[0] == "completed"
    assert (done.folder / "uploaded").exists()


@pytest.mark.parametrize("first", ["sh -c 'echo; read _'", "sh -c 'echo; read _' | cat"])
def test_a_post_train_script_goes_on_from_one_command_to_the_next(pod, first):
    done = pod().begin(f"{first}; sleep 0.1; touch published", stage=POST_TRAIN).terminate()
    soon(lambda: "letting the post-train script finish" in done.state.text)
    done.processes[0].stdin.write(b"\n")
    assert done.ends() == ("completed", 0, "every stage finished")
    assert (done.folder / "published").exists()


def test_a_post_train_script_is_killed_at_the_deadline(pod):
    name, _, detail = pod(drain_timeout=0.1).begin(OBEYS, stage=POST_TRAIN).terminate().ends()
    assert (name, "the post-train script" in detail) == ("timed-out", True)


def test_a_command_that_ends_by_itself_is_not_drained(pod):
    ended = pod().begin(OBEYS).exits(0, 3)
    ended.supervisor.leave()
    assert (ended.ends(), ended.calls) == (("failed", 3, "rank 0 exited with code 3"), [])


def test_only_the_latest_attempt_counts(pod):
    again = pod().begin(OBEYS).exits(0, 3).stop().begin(OBEYS).exits(0, 0)
    assert again.terminate().ends()[0] == "completed"
    assert [each.outcome for each in again.state.report.attempts] == ["failed", "completed"]


def test_workers_that_a_pre_stop_hook_ends_with_zero_have_not_completed(pod):
    going = pod().begin(OBEYS)
    (going.folder / pod_files.POD_GOING).touch()
    assert going.exits(0, 0).terminate().ends() == (
        "interrupted",
        143,
        "cut short by the termination of pod a",
    )


@pytest.fixture
def asked(pod):
    """A terminating pod whose one rank is in a loop, and has been asked to save."""
    going = pod(checkpoint=True).begin(OBEYS)
    rank = going.rank().trains()
    going.terminate()
    return going, rank.hears(DRAIN)


def test_a_rank_in_a_loop_is_asked_once_and_gets_no_signal(asked):
    going, rank = asked
    rank.says(SAVED)
    assert going.exits(0, 143).ends() == ("interrupted", 143, "saved step 7 to /out/checkpoint-7")
    assert (rank.heard, going.record.checkpoint, going.record.handled) == ([DRAIN], SAVED.checkpoint, None)


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [("NameError: metrics", 1, "raised NameError: metrics"), (None, 2, "exited with code 2")],
)
def test_an_error_on_the_way_out_after_a_whole_save_is_no_failure(asked, error, code, words):
    going, rank = asked
    rank.says(SAVED, *([raised(error)] if error else []))
    detail = f"saved step 7 to /out/checkpoint-7; on the way out, rank 0 {words}"
    assert going.exits(0, code).ends() == ("interrupted", 143, detail)
    assert (going.record.report.failure, going.supervisor.peers.fault) == (None, None)


def test_an_error_before_the_save_is_whole_is_a_failure(asked):
    going, rank = asked
    rank.says(raised("OSError: no space"))
    assert going.exits(0, 1).ends() == ("failed", 1, "rank 0 raised OSError: no space")


def test_a_rank_that_leaves_without_saving_has_not_completed(asked):
    assert asked[0].exits(0, 0).ends() == ("interrupted", 143, "nothing was saved: the save did not finish")


def test_a_rank_that_reaches_its_last_step_instead_has_completed(asked):
    going, rank = asked
    rank.says(Loop("finished", "transformers", 0))
    assert going.exits(0, 0).ends()[0] == "completed"


def test_a_script_that_was_held_around_a_rank_that_finished_has_not_completed(pod):
    script = "trap 'exit 0' TERM; sh -c 'echo $$ >rank; echo; read _'; touch published"
    going = pod(checkpoint=True).begin(script)
    rank = Rank(going.supervisor, int((going.folder / "rank").read_text())).trains()
    going.terminate()
    rank.hears(DRAIN).says(Loop("finished", "transformers", 0))
    going.processes[0].stdin.write(b"\n")
    assert (going.ends()[0], (going.folder / "published").exists()) == ("interrupted", False)


def test_a_rank_that_declines_gets_the_signal(asked):
    going, rank = asked
    rank.says(Declined("drain", "it has left its loop", wants_signal=True))
    assert "had no handler for SIGTERM" in going.ends()[2]
