"""What earlier releases left on a volume still resumes, and a job that mixes releases loses none of it."""

import json
import os
import shutil
import subprocess

import pytest

from hyperpod_graceful.rehearsal.agent_api import free_port
from tests.support.agent import CLI, WORKER, start_together, training_environ
from tests.support.gang import complete
from tests.support.ranks import ALL_AGREE, FRAMEWORKS, OFFLINE, attempts, lines
from tests.support.released import RELEASES, assert_keeps
from tools import released

RELEASE = RELEASES["0.2.0"]
PINNED = RELEASE.files / "checkpoints"
WRITTEN_IN = "/tmp/job/a/b/c"
# For each pinned folder, the output folder that its script was given and the step that was saved last.
CHECKPOINTS = {
    "transformers-drain": ("out", 3),
    "transformers-periodic": ("runs/%Y%m%d-%H%M%S", 4),
    "lightning-drain": ("out", 3),
    "lightning-periodic": ("out", 4),
}


def weights(log):
    (line,) = lines(log, "weights ")
    return json.loads(line.removeprefix("weights "))


def put_back(name, folder, pinned=PINNED):
    """Git keeps neither the path nor the time that a marker holds of a script's own file."""
    shutil.copytree(pinned / name, folder, dirs_exist_ok=True)
    for path in folder.rglob("hyperpod-graceful.json"):
        path.write_text(path.read_text().replace(WRITTEN_IN, str(folder)))
        marker = json.loads(path.read_text())
        if marker.get("modified") and os.path.exists(marker["target"]):
            os.utime(marker["target"], ns=(int(marker["modified"]),) * 2)


def test_the_releases_checkpoints_resume_to_the_weights_of_an_undisturbed_run(server, folder):
    for name, (output, step) in CHECKPOINTS.items():  # in one test, so that the frameworks load once
        (here := folder / name).mkdir()
        with attempts(server, here, PINNED / f"with_{name.partition('-')[0]}.py") as train:
            expected = weights(train("undisturbed", agent=False).ends(0).log)
            put_back(name, here)
            resumed = train(output, run="pinned").ends(0)
        assert resumed.steps == list(range(step + 1, 9)), (name, resumed.said, resumed.risks)
        assert weights(resumed.log) == pytest.approx(expected, rel=1e-4), name  # another CPU began them


@pytest.mark.parametrize(
    ("name", "step"),
    [
        *(("transformers-drain", 7), ("transformers-periodic", 4), ("transformers-bad", 2)),
        *(("transformers-unloadable", 2), ("lightning-drain", 7), ("lightning-periodic", 2)),
        *(("loop-drain", 7), ("loop-periodic", 4), ("loop-finished", 8)),
    ],
)
def test_the_checkpoints_of_0_3_0_resume_exactly_and_are_unchecked(server, folder, name, step):
    pinned, framework = RELEASES["0.3.0"].files / "checkpoints", name.partition("-")[0]
    with attempts(server, folder, pinned / f"with_{framework}.py") as train:
        (folder / "out").mkdir()
        expected = weights(train(agent=False).ends(0).log)
        shutil.rmtree(folder / "out")
        put_back(name, folder, pinned)
        resumed = train(run="pinned").ends(0)
    assert resumed.steps == list(range(step + 1, 9)), (resumed.said, resumed.risks)
    assert weights(resumed.log) == pytest.approx(expected, rel=1e-5)  # another CPU may have begun them
    unchecked = f"unchecked: the checkpoint has no witness of its next step; {ALL_AGREE}"
    assert resumed.verdicts == (set() if framework == "loop" else {unchecked})


@pytest.fixture
def mixed_job(agent):
    """Starts two pods, of which the one with node rank `old` runs the release."""
    RELEASES["0.3.0"].require_history()

    def start(*words, old, **options):
        options |= {"ranks": 1, "port": free_port()}
        commands = [released.command("0.3.0") if rank == old else CLI for rank in range(2)]
        return start_together(
            [
                agent(*words, cli=cli, host=f"127.0.0.{2 + rank}", **options)
                for rank, cli in enumerate(commands)
            ]
        )

    return start


@pytest.mark.long
@pytest.mark.parametrize("old", [0, 1], ids=["old hub", "new hub"])
def test_pods_of_two_releases_say_so_and_each_drains_for_itself(mixed_job, old):
    pods = mixed_job(WORKER, "--save=0", old=old, run=("--gang", "--run-id", "mixed"))
    pods[1].prints("no job link to node rank 0")
    for pod in pods:
        assert "got SIGTERM" not in pod.prints(": training").log
        pod.terminate().ends("interrupted", 143)
        assert "saved after 1 signal" in pod.log


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("old", [0, 1], ids=["old hub", "new hub"])
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_pods_of_two_releases_lose_no_checkpoint(mixed_job, server, folder, framework, old):
    pinned = RELEASES["0.3.0"].files / "checkpoints"
    put_back(f"{framework}-drain", folder, pinned)
    run = ("--checkpoint", "auto", "--run-id", "pinned")
    pods = mixed_job(pinned / f"with_{framework}.py", old=old, run=run, env=OFFLINE, environment=FRAMEWORKS)
    complete(pods)
    assert "not protected" in pods[0].log
    with attempts(server, folder, pinned / f"with_{framework}.py") as train:
        assert train(run="pinned").ends(0).steps == [8]


@pytest.mark.long
def test_rehearse_keeps_its_json(folder):
    then = RELEASE.data("rehearse.json")
    options = ("--resume", "--after=1s", "--checkpoint=auto", "-o", "json")
    job = ("hyperpodrun", "--nproc_per_node=2", RELEASE.files / "rehearsed.py", "out", "1000000")
    environ = {**training_environ(folder, FRAMEWORKS), **OFFLINE}
    command = [CLI, "rehearse", *options, "--", *job]
    today = json.loads(subprocess.check_output(command, cwd=folder, env=environ))
    assert today.keys() >= then.keys() and today["checkpoint"].keys() >= then["checkpoint"].keys()
    assert_keeps(today, {key: then[key] for key in ("passed", "outcome", "exit", "stepsLost")})
