"""Which checkpoint a loop resumes from, and what is deleted on the way."""

import contextlib
import json
import os
import shutil
import sys
import uuid
from types import SimpleNamespace

import pytest

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import rank_link, records
from hyperpod_graceful_patch.rank.checkpoints import choosing, markers, save_lock, store
from hyperpod_graceful_patch.rank.checkpoints.identity import Identity
from hyperpod_graceful_patch.rank.checkpoints.store import Save, Store
from tests.support.object_store import object_store


class Start:
    """Rank 0 of one start of a loop."""

    def __init__(self, client, output, earlier, scripts_choice):
        self.output = output
        self.store = Store(Identity.of("transformers", output, earlier), output, ("", "ours/run"), client.say)
        self.choice = choosing.choose(client, self.store, choosing.SearchOptions(scripts_choice))
        self.step = self.choice.step if self.choice.path else None

    def write(self, step, reason="periodic", target=None):
        folder = self.output / (f"ours/run/step-{step}" if target else f"checkpoint-{step}")
        save = self.store.begin(Save(folder, step, reason, target))
        path = save.path if target else save.path / "weights"
        path.parent.mkdir(exist_ok=True)
        path.write_text("1234")
        return save

    def save(self, *steps, reason="periodic", target=None, prune=()):
        for step in steps:
            save = self.write(step, reason, target)
            self.store.commit(save)
            self.store.prune(save, prune)
            self.store.save_lock.release()
        return self

    def finish(self):
        self.store.finish()
        return self


@pytest.fixture
def start(tmp_path, monkeypatch, client):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variables.RUN_ID, str(uuid.uuid4()))

    def run(command="train.py", output="out", pod=None, job=None, earlier=(), chose=None):
        monkeypatch.setattr(sys, "argv", command.replace("{}", output).split())
        monkeypatch.setenv(variables.RANK_SOCKET, pod or str(uuid.uuid4()))
        monkeypatch.setenv(variables.JOB, job or "")
        return Start(client, tmp_path / output, [tmp_path / each for each in earlier], chose)

    return run


def said(wire):
    return [each.text for each in wire.sent(rank_link.LogLine | records.Incident)]


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("train.py", "out/v0-20250101-120000", "out/v1-20250102-093000"),
        ("train.py", "out[x]/version_9", "out[x]/version_10"),
        ("train.py", "out/2025-01-01/12-00-00/model", "out/2025-01-02/09-30-00/model"),
        ("train.py --output_dir={}", "out/run-1735732800", "out/run-1735732999"),
        ("train.py --output_dir {} --name {}", "out/20250101-1200", "out/20250102-0900"),
    ],
)
def test_a_folder_whose_name_was_made_up_is_resumed(start, command, first, second):
    start(command, first).save(9, 10)
    assert start(command, second).step == 10


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("train.py --output_dir {}", "out/diverged", "out/start-over"),
        ("train.py --output_dir {}", "out/v1", "out/v2"),
        ("train.py --output_dir {}", "out/2025-01-01", "out/2025-01-02"),
        ("train.py config.yaml", "out/v1", "out/v2"),
        ("train.py", "out/diverged", "out/start-over"),
    ],
)
def test_a_folder_that_the_user_chose_starts_anew_and_a_line_names_the_old(
    start, wire, tmp_path, command, first, second
):
    start(command, first).save(10)
    (tmp_path / "config.yaml").write_text(f"output_dir: {second}\n")
    assert start(command, second).step is None
    assert said(wire)[-1].startswith(f"not resuming from {tmp_path / first}/checkpoint-10: ")


def test_another_runs_checkpoint_is_not_resumed(start, monkeypatch):
    start().save(10)
    monkeypatch.setenv(variables.RUN_ID, str(uuid.uuid4()))
    assert start().step is None


def test_within_one_job_any_new_name_was_made_up(start):
    start(output="out/brave-otter", job="a").save(10)
    assert start(output="out/calm-heron", job="a").step == 10


def test_a_changed_command_line_resumes_in_the_same_folder_also_when_it_changes_back(start):
    start("train.py --batch 8").save(10)
    assert start("train.py --batch 4").save(20).step == 10
    assert start("train.py --batch 8").save(30).finish().step == 20
    assert start("train.py --batch 8 --steps 99").step == 30


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("pretrain.py", "out"), ("tune.py", "out")),
        (("train.py --stage 1", "out"), ("train.py --stage 2", "out")),
        (("train.py --lr 0.1 out/0.1", "out/0.1"), ("train.py --lr 0.2 out/0.2", "out/0.2")),
    ],
)
def test_the_stages_of_one_job_each_resume_their_own(start, first, second):
    start(*first, pod="first").save(50).finish()
    assert start(*second, pod="first").save(10).step is None
    assert start(*first, pod="second").finish().step == 50
    assert start(*second, pod="second").step == 10


def test_a_script_that_skips_its_finished_folds_resumes_the_right_one(start):
    start("folds.py", "out/fold0").save(50).finish()
    assert start("folds.py", "out/fold1").step is None
    start("folds.py", "out/fold1", earlier=["out/fold0"]).save(10)
    assert start("folds.py", "out/fold1").step == 10


def test_an_earlier_call_that_runs_again_does_not_write_over_a_later_ones_checkpoint(start):
    start(earlier=["out"]).save(10)
    assert start(pod="second").save(10, 20).finish().step is None
    assert start(pod="second", earlier=["out"]).step == 10


def test_the_one_written_last_wins_also_with_a_lower_step(start):
    start().save(30).save(20)
    assert start().step == 20


@pytest.mark.parametrize(
    ("chosen", "age", "step"), [("out/own.ckpt", 60, None), ("out/own.ckpt", -60, 3), ("warm.ckpt", 60, 3)]
)
def test_the_scripts_choice_wins_only_if_it_was_written_later(start, tmp_path, chosen, age, step):
    start(chose="warm.ckpt").save(3)
    (tmp_path / chosen).write_text("20 steps")
    when = (tmp_path / "out/checkpoint-3/weights").stat().st_mtime + age
    os.utime(chosen, (when, when))
    assert start(chose=chosen).step == step


def test_what_was_left_half_written_is_deleted_also_from_the_last_release(start, tmp_path):
    first = start().save(2)
    first.write(4)
    first.write(6)
    first.store.save_lock.release()
    old = (tmp_path / "out/checkpoint-6").rename(tmp_path / "out/incomplete-checkpoint-6")
    (old / markers.SAVING).rename(old / markers.NAME)
    assert (start().step, os.listdir("out")) == (2, ["checkpoint-2"])


def test_nothing_is_touched_while_an_earlier_pod_still_saves(start, monkeypatch):
    monkeypatch.setattr(choosing, "collective_timeout", lambda: 0.0)
    old = start().save(2)
    save = old.write(4)
    assert start().step == 2
    old.store.commit(save)
    old.store.save_lock.release()
    assert start().step == 4


def test_a_save_on_another_machine_counts_as_alive_while_its_files_grow(start, monkeypatch):
    old = start()
    save = old.write(4)
    monkeypatch.setattr(save_lock, "this_host", lambda: "another")
    (found,) = old.store.search.in_folder(old.output)
    assert save_lock.is_growing(found)
    for path in [*save.folder.iterdir(), save.folder]:
        os.utime(path, (1, 1))
    assert not save_lock.is_growing(found)


def test_a_folder_that_another_pod_has_taken_over_is_not_marked_by_the_first(start, monkeypatch):
    monkeypatch.setattr(choosing, "collective_timeout", lambda: 0.0)
    old = start()
    save = old.write(4)
    start().write(4)
    with pytest.raises(FileExistsError):
        old.store.commit(save)
    assert not markers.read(save.folder).whole


def test_a_copy_is_neither_resumed_nor_deleted_and_nor_are_notes_beside_ours(start, tmp_path):
    start().save(3, reason="drain", target="last.ckpt")
    ours = tmp_path / "out/ours/run"
    for name in ("step-3 (copy)", "step-30"):
        shutil.copytree(ours / "step-3", ours / name)
    (ours / "step-3/notes.txt").write_text("the good one")
    assert start().save(5, reason="drain", target="last.ckpt", prune=["drain"]).choice.path == str(
        ours / "step-3/last.ckpt"
    )
    assert os.listdir(ours / "step-3") == ["notes.txt"]
    assert len(list(ours.glob("*/last.ckpt"))) == 3


def test_a_copy_of_the_whole_folder_is_resumed_there_but_never_pruned(start, tmp_path):
    start().save(3, reason="drain")
    shutil.copytree("out", "backup/deep/out")
    assert start(output="backup/deep/out").save(5, reason="drain", prune=["drain"]).step == 3
    assert (tmp_path / "backup/deep/out/checkpoint-3/weights").exists()


def test_only_the_named_reasons_are_pruned_and_only_for_finite_weights(start):
    loop = start().save(1, reason="request").save(2).save(3, 4, reason="timer", prune=["timer"])
    loop.store.finite = False
    loop.save(5, reason="timer", prune=["timer"])
    assert sorted(os.listdir("out")) == [f"checkpoint-{step}" for step in (1, 2, 4, 5)]
    assert start().step == 4


def test_our_own_checkpoint_makes_room_for_the_scripts_even_if_it_is_the_only_one(start, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2))
    loop = start().save(1, reason="drain").save(2)
    assert os.listdir("out") == ["checkpoint-2"]
    loop.save(4)
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-4"]


def test_our_own_checkpoint_does_not_make_room_for_another_of_ours_if_it_is_the_only_one(start, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2))
    start().save(1, reason="drain").write(2, "drain")
    assert sorted(os.listdir("out"))[-2:] == ["checkpoint-1", "checkpoint-2"]


@pytest.mark.parametrize(("output", "is_listed"), [("out", False), ("run-20260102-120000", True)])
def test_a_crowded_parent_is_read_to_its_end_only_for_a_name_that_was_made_up(
    start, tmp_path, monkeypatch, output, is_listed
):
    start(output=output.replace("0102", "0101")).save(7)
    for number in range(3000):
        (tmp_path / f"someone-elses-{number}").touch()
    seen, scan = set(), os.scandir

    @contextlib.contextmanager
    def counting(path):
        with scan(path) as entries:
            # The folders of other runs of this test lie beside ours, and are listed too.
            yield (seen.add(each.name) or each for each in entries) if path == tmp_path else entries

    monkeypatch.setattr(os, "scandir", counting)
    assert start(output=output).step == 7
    assert (sum(name.startswith("someone") for name in seen) > 1000) == is_listed


def test_each_index_of_a_job_whose_pods_train_alone_resumes_its_own(start, monkeypatch):
    for index, step in (("0", 10), ("1", 20)):
        monkeypatch.setenv("JOB_COMPLETION_INDEX", index)
        assert start(job="sweep").save(step).step is None
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "0")
    assert start(job="sweep").step == 10


def test_a_checkpoint_is_on_the_disk_before_an_older_one_goes(start, monkeypatch):
    seen = []
    monkeypatch.setattr(
        store, "sync", lambda path, _: seen.append((path.name, os.path.exists("out/checkpoint-1")))
    )
    start().save(1, 2, reason="timer", prune=["timer"])
    assert seen == [("checkpoint-2", True)]


def test_a_bad_checkpoint_is_skipped_kept_and_can_be_tried_again(start, wire, tmp_path):
    start().save(2, 4)
    markers.write_note(tmp_path / "out/checkpoint-4", markers.BAD, "it failed its check")
    assert start().save(4).step == 2
    assert wire.sent(records.Incident)[0].kind == records.CHECKPOINT_PASSED_BY
    shutil.rmtree("out/checkpoint-4")
    os.unlink(f"out/previous-checkpoint-4/{markers.BAD}")
    assert start().choice.path.endswith("previous-checkpoint-4")


@pytest.mark.parametrize(("errors", "step"), [(1, 4), (2, 2)])
def test_a_checkpoint_is_bad_once_its_loading_has_raised_twice(start, tmp_path, errors, step):
    start().save(2, 4)
    for number in range(errors):
        markers.write_note(tmp_path / "out/checkpoint-4", f"{markers.LOAD_ERROR}{number}", "KeyError")
    assert start().step == step


@pytest.mark.parametrize(("bad", "step"), [((4, 5), 3), ((3, 4, 5), None)])
def test_three_failures_in_a_row_end_the_restarts(start, tmp_path, bad, step):
    start().save(1, 2, 3, 4, 5)
    for each in bad:
        markers.write_note(tmp_path / f"out/checkpoint-{each}", markers.BAD, "")
    assert start().step == step


def test_a_start_is_fresh_only_if_the_run_has_no_checkpoint_at_all(start, wire, tmp_path):
    start().save(2)
    markers.write_note(tmp_path / "out/checkpoint-2", markers.BAD, "")
    assert start().choice.skips_all
    assert len(wire.sent(rank_link.Fresh)) == 1


@pytest.mark.parametrize("change", ["truncated", "deleted", "written over"])
def test_a_checkpoint_that_has_changed_is_skipped(start, tmp_path, change):
    start().save(2).save(4, target=str(tmp_path / "model.ckpt"))
    if change == "deleted":
        os.unlink("model.ckpt")
    elif change == "truncated":
        before = os.stat("model.ckpt")
        os.truncate("model.ckpt", 2)
        os.utime("model.ckpt", ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        os.utime("model.ckpt", (1, 1))
    assert start().step == 2


@pytest.mark.parametrize("name", ["a\u3000b", "a\u00a0b", "a\tb"])
def test_a_path_is_stored_as_it_is(start, tmp_path, name):
    start().save(4, target=str(tmp_path / name))
    assert start().choice.path == str(tmp_path / name)


def test_a_huge_marker_is_not_read(start, wire):
    start().save(2, 4)
    os.truncate(f"out/checkpoint-4/{markers.NAME}", 2**40)
    assert start().step == 2
    assert "larger than" in said(wire)[0]


def test_a_volume_with_no_rename_no_overwrite_and_no_delete_serves(start):
    with object_store() as volume:
        first = start(output=f"{volume}/out").save(2)
        first.write(3, "drain")
        first.store.save_lock.release()
        assert start(output=f"{volume}/out").save(3, reason="drain").finish().step == 2
        assert start(output=f"{volume}/out").choice.path == f"{volume}/out/ours/run/step-3/checkpoint-3"


def test_a_save_in_an_evaluation_keeps_out_of_the_scripts_way_where_it_could_not_be_renamed(start):
    with object_store(allow_delete=True) as volume:
        for output, name in ((f"{volume}/out", "step-4"), ("out", "checkpoint-4")):
            loop = start(output=output)
            loop.output.mkdir()
            save = loop.store.begin(
                Save(loop.output / "checkpoint-4", 4, "drain", pending=("evaluate", "save"))
            )
            loop.store.save_lock.release()
            assert (save.folder.name, save.path.name) == (name, "checkpoint-4")


def test_a_full_disk_leaves_no_folder_with_a_partial_marker(start):
    with object_store(allow_delete=True, capacity=100) as volume:
        loop = start(output=f"{volume}/out")
        with pytest.raises(OSError, match="No space"):
            loop.write(4)
        loop.store.save_lock.release()
        assert os.listdir(volume / "out") == []


def test_the_marker_is_stored_in_this_form(start, tmp_path):
    start().save(10)
    assert sorted(os.listdir("out/checkpoint-10")) == ["hyperpod-graceful.json", "weights"]
    stored = json.loads((tmp_path / "out/checkpoint-10" / markers.NAME).read_text())
    assert [len(stored.pop(name)) for name in ("commands", "job", "output", "host")] == [1, 12, 12, 12]
    assert stored == {
        "v": 1,
        "format": 1,
        "run": os.environ[variables.RUN_ID],
        "script": "transformers train.py",
        "call": 0,
        "step": 10,
        "world": 1,
        "whole": True,
        "reason": "periodic",
        "files": 1,
        "size": 4,
        "pending": [],
        "serial": 1,
        "state": 0,
        "finite": True,
    }
