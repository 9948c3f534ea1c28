"""`should_save`, `saved` and `latest`, in a loop that needs no torch."""

import contextlib
import os

import pytest

from hyperpod_graceful_patch import protocol, variables
from tests.support.ranks import ForkServer, attempts, drained

LOOP = """
import os, sys, time
from pathlib import Path
from events import event
from hyperpod_graceful_rank import latest, saved, should_save

rank, mistake = int(os.environ["RANK"]), os.environ.get("MISTAKE")
last, path = latest("out") or (0, None)
if path:
    event(f"loaded {Path(path).read_text()}", show=True)
for step in range(last + 1, int(os.environ.get("STEPS", 6)) + 1):
    event(f"step {step}", show=True)
    time.sleep(float(os.environ.get("PACE", 0)))
    if should_save() or step % int(os.environ.get("EVERY", 1000)) == 0:
        path = Path("out", os.environ.get("NAME", f"my\\u3000step {step}.pt"))
        if rank == 0 and mistake != "nothing":
            path.write_text(f"weights of step {step}")
            event(f"writing {step}")
        if not (mistake == "never" or (mistake == "alone" and rank)):
            saved(step + (mistake == "steps") * rank, path)
"""
NOW = protocol.SaveRequest("now", stop=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(ForkServer(tmp_path_factory.mktemp("server"), environment="agent")) as started:
        yield started


@pytest.fixture
def run(server, folder):
    (folder / "script.py").write_text(LOOP)
    with attempts(server, folder, folder / "script.py") as start:
        yield start


def test_a_drain_saves_one_step_exits_143_and_the_next_start_finds_it(run):
    first = drained(run, {}, "step 3")
    assert (first.steps, first.saved) == ([1, 2, 3], [(3, "drain")])
    second = run({}).ends(0)
    assert (second.lines("loaded"), second.steps) == (["loaded weights of step 3"], [4, 5, 6])
    assert {each.resumed_step for each in second.sent(protocol.Loop)} == {None, 3}
    assert run({}, run="another").ends(0).steps == [1, 2, 3, 4, 5, 6]


def test_a_request_saves_and_the_loop_goes_on_and_no_file_is_deleted(run, folder):
    ranks = run(events={"step 3": "pause"}, env={"EVERY": "2"}).paused("step 3").request(NOW).go("step 3")
    assert ranks.ends(0).saved == [(2, "periodic"), (3, "request"), (4, "periodic"), (6, "periodic")]
    assert len(list((folder / "out").glob("*.pt"))) == 4


@pytest.mark.parametrize(("name", "loaded"), [({}, ["loaded weights of step 2"]), ({"NAME": "last.pt"}, [])])
def test_a_save_that_was_cut_short_is_never_found(run, name, loaded):
    run(events={"0:writing 4": "die"}, env={"EVERY": "2", **name}).exit_codes()
    assert run(env=name).ends(0).lines("loaded") == loaded


def test_the_timer_has_all_ranks_save_the_same_steps(run):
    more = {variables.CHECKPOINT_EVERY: "0.05", "PACE": "0.02", "STEPS": "1000000"}
    ranks = run(env=more)
    ranks.wait(lambda: len(ranks.saved) >= 3, "three timed saves").request().ends(143)
    assert {reason for _, reason in ranks.saved} == {"timer", "drain"}


@pytest.mark.parametrize(
    ("mistake", "line"),
    [
        ("nothing", "nothing was written to"),
        ("steps", "the ranks called saved() with different steps: 3, 4"),
        ("alone", "saved() was not called"),
        ("never", "should_save() returned True, but saved() was not called"),
    ],
)
@pytest.mark.parametrize(
    "request_", [NOW, protocol.SaveRequest("drain", stop=True)], ids=["request", "drain"]
)
def test_a_wrong_use_gets_a_clear_line_and_never_a_hang(run, folder, mistake, line, request_):
    ranks = run(events={"step 3": "pause"}, env={"MISTAKE": mistake}).paused("step 3")
    ranks.request(request_).go("step 3").ends(143 if request_.stop else 0)
    assert (ranks.saved, any(line in text for text in ranks.said)) == ([], True)
    assert len(ranks.sent(protocol.Declined)) == 2
    assert run().ends(0).lines("loaded") == []


def test_without_a_supervisor_the_loop_runs_as_written(run, folder):
    os.mkdir(folder / "out")
    assert run(agent=False, env={"EVERY": "2"}).ends(0).steps == [1, 2, 3, 4, 5, 6]
