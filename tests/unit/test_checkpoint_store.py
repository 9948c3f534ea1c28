"""Which checkpoint a loop resumes from, and where one would not survive."""

import json
import sys
from pathlib import Path

import pytest

from hyperpod_graceful_patch import protocol
from hyperpod_graceful_patch.rank.checkpoints import markers, volumes
from hyperpod_graceful_patch.rank.checkpoints.search import Identity
from hyperpod_graceful_patch.rank.checkpoints.store import Save, Store
from hyperpod_graceful_patch.rank.frameworks import wrapping


@pytest.fixture
def loop(tmp_path, monkeypatch):
    """Starts a loop, saves those steps, and returns the step that it resumed from."""
    monkeypatch.chdir(tmp_path)

    def run(command, output, *steps, agent="first", finish=False, earlier=()):
        monkeypatch.setattr(sys, "argv", command.split())
        monkeypatch.setenv(protocol.RUN_ID, "run")
        monkeypatch.setenv(protocol.RANK_SOCKET, agent)
        folder = tmp_path / output
        store = Store(Identity.of("transformers", folder, [tmp_path / each for each in earlier]), 1, print)
        found = store.newest(folder, "")
        for step in steps:
            save = Save(folder / f"checkpoint-{step}", step, "periodic")
            store.begin(save)
            (save.folder / "weights").write_text("1234")
            store.commit(save)
        if finish:
            store.finish()
        return found and found[1].step

    return run


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("train.py", "out/v0-20250101", "out/v1-20250102"),
        ("train.py", "out/2025-01-01/12-00-00/model", "out/2025-01-02/09-30-00/model"),
        ("train.py --output_dir={}", "out[x]/a", "out[x]/b"),
        ("train.py --output_dir {} --name {}", "out/20250101-1200", "out/20250102-0900"),
    ],
)
def test_an_earlier_starts_folder_is_found(loop, command, first, second):
    loop(command.replace("{}", first), first, 9, 10)
    assert loop(command.replace("{}", second), second, agent="second") == 10


def test_a_changed_command_line_resumes_in_the_same_folder_also_when_it_changes_back(loop):
    loop("train.py --batch 8", "out", 10)
    assert loop("train.py --batch 4", "out", 20, agent="second") == 10
    assert loop("train.py --batch 8", "out", 30, agent="third", finish=True) == 20
    assert loop("train.py --batch 8 --steps 99", "out", agent="fourth") == 30


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("pretrain.py", "out"), ("tune.py", "out")),
        (("train.py --stage 1", "out"), ("train.py --stage 2", "out")),
        (("train.py --lr 0.1 out/0.1", "out/0.1"), ("train.py --lr 0.2 out/0.2", "out/0.2")),
    ],
)
def test_the_stages_of_one_job_each_resume_their_own(loop, first, second):
    loop(*first, 50, finish=True)
    assert loop(*second, 10) is None
    assert loop(*first, agent="second", finish=True) == 50
    assert loop(*second, agent="second") == 10


def test_a_script_that_skips_its_finished_folds_resumes_the_right_one(loop):
    loop("folds.py", "out/fold0", 50, finish=True)
    assert loop("folds.py", "out/fold1", agent="second") is None
    loop("folds.py", "out/fold1", 10, earlier=["out/fold0"])
    assert loop("folds.py", "out/fold1", agent="third") == 10


def test_an_earlier_call_that_runs_again_does_not_write_over_a_later_ones_checkpoint(loop):
    loop("two.py", "out", 10, earlier=["out"])
    assert loop("two.py", "out", 10, 20, agent="second", finish=True) is None
    assert loop("two.py", "out", agent="second", earlier=["out"]) == 10


def test_the_marker_is_stored_in_this_form(loop, tmp_path):
    loop("train.py", "out", 10)
    stored = json.loads((tmp_path / "out/checkpoint-10" / markers.NAME).read_text())
    assert markers.NAME == "hyperpod-graceful.json"
    assert len(stored.pop("commands")) == 1
    assert stored == {
        "v": 1,
        "format": 1,
        "run": "run",
        "script": "transformers train.py",
        "call": 0,
        "step": 10,
        "world": 1,
        "whole": True,
        "reason": "periodic",
        "files": 1,
        "size": 4,
        "pending": [],
    }


MOUNTS = r"""1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 /pvc /fsx rw shared:1 - lustre 10.0.0.1@tcp:/fs rw
3 2 8:1 /var/lib/kubelet/pods/1/volumes/kubernetes.io~empty-dir/tmp /fsx/my\040scratch rw - xfs /dev/a rw
4 1 0:4 / /dev/shm rw - tmpfs shm rw"""


@pytest.mark.parametrize(
    ("folder", "kind"),
    [
        ("/fsx/llama", None),
        ("/fsx2/llama", "on the container's own disk"),
        ("/fsx/my scratch/out", "in an emptyDir volume"),
        ("/dev/shm/out", "in memory"),
    ],
)
def test_a_folder_that_dies_with_the_pod_is_told_from_one_that_does_not(folder, kind):
    assert volumes.ephemeral_kind(Path(folder), MOUNTS) == kind


@pytest.mark.parametrize("version", ["4.45.2", "6.0.0.dev0", "main"])
def test_an_unknown_version_is_refused(version):
    wrapping.require_version("4.46.0", (4, 46), 5)
    wrapping.require_version("5.99.0rc1", (4, 46), 5)
    with pytest.raises(wrapping.Unsupported, match=f"version {version} is not among 4.46 to 5.x"):
        wrapping.require_version(version, (4, 46), 5)
