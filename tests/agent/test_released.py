"""What earlier releases left on a volume still resumes, and their pods still train beside today's."""

import json
import os
import re
import shutil
import subprocess

import pytest

from hyperpod_graceful.rehearsal.agent_api import free_port
from tests.support.agent import CLI, start_together, training_environ
from tests.support.gang import SAVING, complete, end_after
from tests.support.marks import long_except
from tests.support.ranks import ALL_AGREE, FRAMEWORKS, OFFLINE, attempts, lines, steps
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
    RELEASE.require_history()

    def start(*words, old, **options):
        options |= {"ranks": 1, "port": free_port()}
        commands = [released.command(RELEASE.version) if rank == old else CLI for rank in range(2)]
        return start_together(
            [
                agent(*words, cli=cli, host=f"127.0.0.{2 + rank}", **options)
                for rank, cli in enumerate(commands)
            ]
        )

    return start


ROLES = ["old hub, new goes", "new hub, old goes", "old hub, old goes", "new hub, new goes"]


@pytest.mark.parametrize("roles", long_except(ROLES, *ROLES[:2]))
def test_an_old_and_a_new_pod_tell_each_other_and_should_stop_gives_both_one_step(mixed_job, roles):
    old = 0 if "old hub" in roles else 1
    pods = mixed_job(RELEASE.files / "own_loop.py", old=old, run=("--gang", "--run-id", "mixed"))
    for pod in pods:
        pod.prints("under way")
    pods[0].prints('/v1/link HTTP/1.1" 200')
    victim = old if "old goes" in roles else 1 - old
    pods[victim].terminate()
    end_after(pods, victim)
    first, second = (re.findall(r"stopped at step (\d+), and it still says True", pod.log) for pod in pods)
    assert first == second != []


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("old", [0, 1], ids=["old hub", "new hub"])
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_an_old_and_a_new_pod_save_and_resume_together(mixed_job, server, folder, framework, old):
    script = PINNED / f"with_{framework}.py"
    with attempts(server, folder, script) as train:
        expected = weights(train("undisturbed", agent=False).ends(0).log)
    options = {"old": old, "run": SAVING, "env": OFFLINE, "environment": FRAMEWORKS}

    (folder / "hold 3").touch()
    first = mixed_job(script, "out", **options)
    first[0].wait(lambda: "step 3\n" in first[0].log, "three steps", 240)
    first[1].terminate()
    first[0].prints("this attempt cannot complete")
    (folder / "hold 3").unlink()
    assert end_after(first, 1).startswith("saved step")

    second = mixed_job(script, "out", **options)
    complete(second)
    assert steps(first[0].log + second[0].log) == list(range(1, 9))
    assert weights(second[0].log) == expected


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
