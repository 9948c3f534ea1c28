import os
import subprocess

import pytest

from tests.support.agent import CLI, WORKER
from tests.support.closing import assert_clean_end
from tests.support.marks import long_except
from tests.support.shapes import SHAPES
from tools import debian, wheels

SAVING = (WORKER, "--save=0.3")


EVERYDAY = ("module", "tee", "nested", "login", "trap", "deaf", "exec-tee", "overwritten-pythonpath")


@pytest.mark.parametrize("name", long_except(SHAPES, *EVERYDAY))
def test_the_checkpoint_is_kept_and_nothing_after_the_agent_runs(agent, folder, name):
    job = agent(*SAVING, shape=SHAPES[name]).trains().terminate()
    code = job.exit_code()
    assert_clean_end(job.log, code, "interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2
    assert "went on" not in job.log
    assert ("trap ran" in job.log) == ("trap ran" in SHAPES[name])
    if "tee.log" in SHAPES[name]:
        assert "outcome=interrupted" in (folder / "tee.log").read_text().splitlines()[-1]
    assert job.processes() == []


@pytest.mark.parametrize("name", ["tee", "publish"])
def test_a_completed_job_exits_zero_and_still_runs_nothing_after_it(agent, name):
    job = agent(WORKER, "--finish", shape=SHAPES[name]).start().reaches("completed")
    job.terminate().ends("completed", 0)
    assert "went on" not in job.log


def test_shutdown_behind_a_pipe_gives_the_agents_code(agent):
    job = agent(WORKER, "--fail=3", shape=SHAPES["tee"]).start().reaches("faulted")
    job.api.call("POST", "/shutdown")
    job.ends("failed", 3)


@pytest.mark.long
@pytest.mark.skipif(not debian.available(), reason="tini comes from apt")
def test_tini_in_front(agent):
    front = [str(debian.programs() / "tini"), "-g", "--"]
    job = agent(*SAVING, front=front, shape=SHAPES["sleep"]).trains()
    job.terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2
    assert "Tini" not in job.log


@pytest.mark.long
def test_a_trap_that_never_exits_does_not_outlast_the_deadline(agent):
    job = agent(WORKER, shape="trap true TERM; AGENT; sleep infinity", run=["--drain-timeout=2"]).trains()
    code = job.terminate().exit_code()
    assert_clean_end(job.log, code, "interrupted", 143)


def test_an_agent_installed_at_start_up(agent):
    install = f"python -m pip install -q --no-index --no-deps --ignore-installed {wheels.agent()}"
    shape = f"python -m venv --without-pip --system-site-packages v && . v/bin/activate && {install} && AGENT"
    job = agent(*SAVING, shape=f"{shape} && echo went on").trains()
    assert "/v/lib/" in job.log
    job.terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2


def test_termination_during_that_install_is_idle(agent, folder):
    os.mkfifo(folder / "requirements.txt")  # pip waits for it
    job = agent(WORKER, shape="python -m pip install --no-index -r requirements.txt && AGENT")
    with open(folder / "requirements.txt", "w"):
        assert job.terminate().ends("idle", 0) == "the agent had not started"


def test_an_agent_that_starts_after_the_signal_leaves_at_once(agent):
    shape = "trap 'late=1' TERM; echo waiting; until [ $late ]; do sleep 0.05; done; AGENT && echo went on"
    job = agent(WORKER, shape=shape).prints("waiting")
    assert job.terminate().ends("idle", 0) == "the agent had not started"
    assert "went on" not in job.log


def launch(*command, **options):
    return subprocess.run([CLI, "run", "--", *command], text=True, capture_output=True, timeout=60, **options)


@pytest.mark.parametrize("code", [0, 1, 127, 143])
def test_a_command_that_ends_by_itself_keeps_its_input_output_and_code(code):
    done = launch("sh", "-c", f"cat; exit {code}", input="hello")
    assert (done.returncode, done.stdout, done.stderr) == (code, "hello", "")


def test_a_script_that_tests_for_the_agent_is_not_misled():
    assert launch("sh", "-c", "command -v hyperpodrun", env={"PATH": "/usr/bin:/bin"}).stdout == ""


def test_bad_usage_names_the_cause():
    assert "no command" in launch().stderr
    missing = launch("hyperpodrunn")
    assert missing.returncode == 2
    assert '"hyperpodrunn": not found' in missing.stderr


def test_run_imports_nothing_heavy():
    loaded = launch("true", env={"PATH": "/bin", "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "hyperpod_graceful.model.values" in loaded
    assert not [name for name in ("kopf", "kubernetes", "aiohttp", "ruamel") if name in loaded]
