import pytest

from hyperpod_graceful_patch.core.outcome import CommandEnd, Outcome, of_command

IDLE, COMPLETED = Outcome("idle", 0, "idle"), Outcome("completed", 0, "done")
FAILED, TIMED_OUT = Outcome("failed", 3, "rank 1 raised"), Outcome("timed-out", 124, "late")
INTERRUPTED = Outcome("interrupted", 143, "saved")


@pytest.mark.parametrize(
    ("ranks", "end", "was_over", "name", "code"),
    [
        (COMPLETED, CommandEnd(0, by_itself=True), False, "completed", 0),
        (COMPLETED, CommandEnd(2, by_itself=True), False, "failed", 2),
        (IDLE, CommandEnd(0, by_itself=True), False, "completed", 0),
        (IDLE, CommandEnd(127, by_itself=True), False, "failed", 127),
        (FAILED, CommandEnd(0, by_itself=True), False, "failed", 0),
        (FAILED, CommandEnd(1, by_itself=True), True, "failed", 1),
        (IDLE, CommandEnd(), False, "idle", 143),
        (COMPLETED, CommandEnd(), False, "interrupted", 143),
        (COMPLETED, CommandEnd(missed_deadline=True), False, "timed-out", 124),
        (INTERRUPTED, CommandEnd(), False, "interrupted", 143),
        (TIMED_OUT, CommandEnd(), False, "timed-out", 124),
        (FAILED, CommandEnd(), False, "failed", 3),
        (FAILED, CommandEnd(), True, "interrupted", 143),
        (TIMED_OUT, CommandEnd(), True, "interrupted", 143),
        (IDLE, CommandEnd(has_trained=False), False, "idle", 143),
        (IDLE, CommandEnd(143, has_trained=False, expects_agent=True), False, "idle", 0),
        (IDLE, CommandEnd(9, has_trained=False, expects_agent=True), False, "unknown", 9),
        (IDLE, CommandEnd(5, by_itself=True, has_trained=False), False, "unknown", 5),
        (IDLE, CommandEnd(is_resident=True), False, "idle", 0),
        (COMPLETED, CommandEnd(is_resident=True), False, "completed", 0),
        (COMPLETED, CommandEnd(1, by_itself=True, is_resident=True), False, "unknown", 1),
        (IDLE, CommandEnd(1, ran_as_stock=True), False, "unknown", 1),
    ],
)
def test_only_the_agent_or_a_command_that_ran_to_its_end_exits_zero(ranks, end, was_over, name, code):
    outcome = of_command(ranks, end, was_over)
    assert (outcome.name, outcome.exit) == (name, code)


def test_the_ranks_failure_is_the_detail_whatever_the_command_returns():
    assert of_command(FAILED, CommandEnd(1, by_itself=True), False).detail == "rank 1 raised"
