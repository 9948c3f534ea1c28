"""`should_save`, `saved` and `latest`, in a loop that needs no torch."""

import contextlib
import os
import shutil

import pytest

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import rank_link
from tests.support.ranks import ForkServer, attempts, drained

LOOP = """
import os, sys, time
from pathlib import Path
from events import event
from hyperpod_graceful_rank import latest, saved, should_save, should_stop

rank, mistake = int(os.environ["RANK"]), os.environ.get("MISTAKE")
last, path = latest("out") or (0, None)
if path:
    event(f"loaded {Path(path).read_text()}", show=True)
for step in range(last + 1, int(os.environ.get("STEPS", 6)) + 1):
    event(f"step {step}", show=True)
    time.sleep(float(os.environ.get("PACE", 0)))
    stops = "ALSO_STOPS" in os.environ and should_stop()
    if should_save() or stops or step % int(os.environ.get("EVERY", 1000)) == 0:
        path = Path("out", os.environ.get("NAME", f"my\\u3000step {step}.pt"))
        path.parent.mkdir(exist_ok=True)
        if rank == 0 and mistake != "nothing":
            path.write_text(f"weights of step {step}")
            event(f"writing {step}")
        if not (mistake == "never" or (mistake == "alone" and rank)):
            saved(step + (mistake == "steps") * rank, path)
"""
ASYNCHRONOUS = """
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from events import event
from hyperpod_graceful_rank import latest, saved, should_save

pending = None
for step in range((latest("out") or [0])[0] + 1, 7):
    event(f"step {step}", show=True)
    if pending:
        future.result()
        saved(*pending)
        pending = None
    asked = should_save()
    if asked or step % 2 == 0:
        pending = step, Path(f"out/step-{step}")
        future = ThreadPoolExecutor().submit(pending[1].write_text, "weights")
    if asked:
        future.result()
        saved(*pending)
        pending = None
"""
NOW = rank_link.SaveRequest("now", stop=False)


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
    assert {each.resumed_step for each in second.sent(rank_link.Loop)} == {None, 3}
    other = run({}, run="another").ends(0)
    assert other.steps == [1, 2, 3, 4, 5, 6]
    assert ["those there are another run's" in text for text in other.risks] == [True]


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
    "request_", [NOW, rank_link.SaveRequest("drain", stop=True)], ids=["request", "drain"]
)
def test_a_wrong_use_gets_a_clear_line_and_never_a_hang(run, folder, mistake, line, request_):
    ranks = run(events={"step 3": "pause"}, env={"MISTAKE": mistake}).paused("step 3")
    ranks.request(request_).go("step 3").ends(143 if request_.stop else 0)
    assert (ranks.saved, any(line in text for text in ranks.said)) == ([], True)
    assert len(ranks.sent(rank_link.Declined)) == 2
    assert run().ends(0).lines("loaded") == []


def test_without_a_supervisor_the_loop_runs_as_written(run, folder):
    os.mkdir(folder / "out")
    assert run(agent=False, env={"EVERY": "2"}).ends(0).steps == [1, 2, 3, 4, 5, 6]


def test_a_loop_that_also_calls_should_stop_answers_every_request(run):
    ranks = run(events={"step 2": "pause", "step 4": "pause"}, env={"ALSO_STOPS": "1"})
    ranks.paused("step 2").request(NOW).go("step 2").drain_at("step 4")
    assert ranks.saved == [(2, "request"), (4, "drain")]


def test_a_loop_that_raises_has_not_finished(run, folder):
    ranks = run(events={"step 3": "full"}, env={"EVERY": "2"}, world=1).ends(1)
    assert ranks.sent(rank_link.Loop)[-1].state == "left"
    assert list(folder.rglob("*.finished")) == []


def test_a_loop_that_only_stops_is_told_that_it_gets_no_timed_saves(run, folder):
    script = "from hyperpod_graceful_rank import should_stop\nwhile not should_stop(): pass"
    (folder / "script.py").write_text(script)
    ranks = run(env={variables.CHECKPOINT_EVERY: "0.01"}, world=1)
    ranks.wait(lambda: ranks.risks, "the warning")
    assert [text.startswith("no timed saves: the loop calls should_stop()") for text in ranks.risks] == [True]


def test_an_asynchronous_save_is_marked_at_a_later_step_and_does_not_stand_in_for_a_drains(run, folder):
    (folder / "script.py").write_text(ASYNCHRONOUS)
    first = drained(run, {}, "step 5")
    assert first.saved == [(2, "periodic"), (4, "periodic"), (5, "drain")]
    assert run().ends(0).steps == [6]


@pytest.mark.parametrize(
    "move", [os.rename, shutil.copytree, lambda *a: shutil.copytree(*a, copy_function=shutil.copy)]
)
def test_a_folder_that_was_moved_or_copied_is_resumed_from_its_own_files(run, folder, move):
    drained(run, {}, "step 3")
    (folder / "moved").mkdir()
    move(folder / "out", folder / "moved/out")
    second = run({}, env={"CWD_0": "moved", "CWD_1": "moved"}).ends(0)
    assert (second.steps, f"step 3: {folder}/moved/out/" in second.said[0]) == ([4, 5, 6], True)


def test_a_script_that_was_renamed_goes_on(run, server, folder):
    drained(run, {}, "step 3")
    with attempts(server, folder, (folder / "script.py").rename(folder / "renamed.py")) as start:
        assert start({}).ends(0).steps == [4, 5, 6]


def test_checkpoints_that_nobody_marked_are_not_passed_over_in_silence(run, folder):
    os.mkdir(folder / "out")
    run(agent=False, env={"EVERY": "6"}).ends(0)
    (warning,) = run().ends(0).risks
    assert warning.startswith(f"latest() finds no checkpoint in {folder}/out: it has files such as my")


def test_with_no_job_link_the_ranks_agree_through_the_volume(run):
    first = run(link=False, events={"1:step 4": "pause"}, env={"EVERY": "2"}).paused("step 4", ranks=1)
    first.wait(lambda: first.saved and 4 in first.steps, "rank 0's save of step 4").close()
    assert run(link=False).ends(0).lines("loaded") == ["loaded weights of step 2"]
