"""The command's parent as PID 1, and what it leaves as stock."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import hyperpod_graceful_patch
from hyperpod_graceful_patch import variables
from tests.support.agent import CLI, WORKER, changed_patch, training_environ
from tests.support.closing import assert_clean_end, closing
from tests.support.marks import long_except
from tests.support.ranks import SCRIPTS

ALWAYS = {variables.PARENT: variables.ALWAYS}
START = "from hyperpod_graceful.rehearsal.agent_api import *; assert AgentApi(8080).start() == 200"


def launch(*command, env=None, **options):
    environ = {"PATH": "/usr/bin:/bin", **(env or {})}
    words = [CLI, "run", "--", *map(str, command)]
    return subprocess.run(words, env=environ, text=True, capture_output=True, timeout=60, **options)


def test_it_reaps_orphans(network):
    node = network.start("node", "sh", "-c", "(sleep 600 &); echo up; exec sleep 700", env=ALWAYS).prints(
        "up"
    )
    (orphan,) = node.wait(lambda: node.find("600"), "the orphan").find("600")[-1:]
    assert orphan.ppid() == node.first.pid
    orphan.kill()
    node.wait(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")


@pytest.mark.parametrize("name", ["HUP", "QUIT", "USR1", "USR2"])
def test_it_passes_on_other_signals(network, name):
    node = network.start("node", "sh", "-c", f"trap 'exit 7' {name}; echo up; sleep 600 & wait", env=ALWAYS)
    node.prints("up").terminate(signal.Signals[f"SIG{name}"])
    assert node.ends("failed", 7) == "the command exited with code 7"


def test_a_command_that_is_killed_gives_a_shells_code(network):
    assert network.start("node", "sh", "-c", "kill -9 $$", env=ALWAYS).ends("failed", 137)


def test_a_command_that_never_trains_keeps_its_input_output_and_code(tmp_path):
    done = launch("sh", "-c", "cat; exit 5", input="hello", env=training_environ(tmp_path))
    assert (done.returncode, done.stdout, done.stderr) == (5, "hello", "")
    assert list(tmp_path.iterdir()) == []


def test_the_command_gets_its_variables_and_signals_as_they_were():
    status = launch("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status", env=ALWAYS).stdout
    assert [int(mask, 16) & 0xFFFFFFF for mask in re.findall(r"\t(\w+)", status)] == [0, 0]
    seen = launch("env", "-0", env={**ALWAYS, "my.setting": "it's\nodd"}).stdout.strip("\0").split("\0")
    others = [entry for entry in seen if not re.match("HYPERPOD_GRACEFUL_|PYTHONPATH=|PWD=|LC_CTYPE=", entry)]
    assert sorted(others) == ["PATH=/usr/bin:/bin", "my.setting=it's\nodd"]


def test_a_script_with_no_first_line_runs(tmp_path):
    (tmp_path / "script").write_text("echo ran $1")
    (tmp_path / "script").chmod(0o755)
    assert launch(tmp_path / "script", "so", env=ALWAYS).stdout == "ran so\n"


def test_ctrl_c_at_a_terminal_is_a_drain_that_tee_outlives(folder):
    ours, theirs = pty.openpty()
    script = f"read word; echo $word; torchrun {WORKER} --save=0.2 2>&1 | tee log; echo went on"
    words = ["setsid", "--ctty", "--wait", CLI, "run", "--", "bash", "-c", script]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(words, env=training_environ(folder), cwd=folder, **streams) as process:
        seen = b""
        for typed, awaited in ((b"hello\n", b": training"), (b"\x03", b'SIGTERM"')):
            os.write(ours, typed)
            while awaited not in seen:
                seen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert_clean_end(seen.decode(), process.returncode, "interrupted", 143)
    assert seen.count(b"hello") == 2 and b"went on" not in seen
    assert "saved after 1 signal" in (folder / "log").read_text()


@pytest.mark.parametrize("broken", ["spawn.py", "workload.py"])
def test_if_it_cannot_start_the_command_runs_as_stock(tmp_path, broken):
    patch = shutil.copytree(Path(hyperpod_graceful_patch.__file__).parent, tmp_path / "patch")
    (patch / "parent" / broken).write_text("half a file (")
    words = ["sh", patch / "launch.sh", "sh", "-c", "echo ran; exit 3"]
    environ = {**training_environ(tmp_path), **ALWAYS}
    with subprocess.Popen(words, env=environ, text=True, stdout=-1, stderr=-1) as process:
        output, errors = process.communicate()
    assert (process.returncode, output) == (3, "ran\n")
    assert re.fullmatch(
        r".* not protected: the parent cannot start \(SyntaxError.*running as stock\n", errors
    )


def test_ranks_on_other_machines_get_one_line_and_run_as_stock():
    done = launch("sh", "-c", "echo $PPID; exit 4; mpirun -H a,b python train.py")
    assert (done.returncode, done.stdout) == (4, f"{os.getpid()}\n")
    line = "not protected: mpirun starts ranks where we cannot reach them; running as stock"
    assert done.stderr == f"[hyperpod-graceful] {line}\n"


def test_an_agent_that_a_script_starts_is_followed_all_the_same(agent, folder):
    (folder / "train.sh").write_text('"hyper""podrun" "$@"; echo went on')
    job = agent(WORKER, "--save=0.3", shape="exec bash train.sh ARGS").trains()
    job.terminate().ends("interrupted", 143)
    assert job.log.count("saved after 1 signal") == 2
    assert "went on" not in job.log


@pytest.mark.parametrize("command", ["bash train.sh", "python train.py"])
def test_a_command_that_is_terminated_before_it_trains_is_not_passed_off_as_done(network, folder, command):
    (folder / "train.sh").write_text("echo installing; sleep 600; torchrun train.py")
    (folder / "train.py").write_text("import time; print('installing', flush=True); time.sleep(600)")
    assert network.start("node", *command.split()).prints("installing").terminate().ends("idle", 143)


@pytest.mark.long
def test_plain_python_that_announces_nothing_is_drained_all_the_same(network, folder):
    (folder / "train.py").write_text(f"import runpy, torch; runpy.run_path({WORKER!r})")
    node = network.start("node", "bash", "-c", "python train.py --save=0.2 | cat; echo went on")
    assert (
        node.prints(": training").terminate().ends("interrupted", 143)
        == "1 of 1 workers exited after SIGTERM"
    )
    assert "saved after 1 signal" in node.log and "went on" not in node.log


@pytest.mark.long
def test_plain_python_that_fails_behind_a_pipe_is_called_failed(network):
    env = {"MASTER_ADDR": "node", "MASTER_PORT": "23456", "RANK": "0", "WORLD_SIZE": "1"}
    env["EVENTS"] = json.dumps({"begin 2": "full"})
    node = network.start("node", "bash", "-c", f"python {SCRIPTS}/with_handler.py | cat", env=env)
    assert (node.exit_code(), node.record["outcome"]) == (0, "failed")
    assert "No space left on device" in node.record["detail"]


def test_a_rank_that_a_script_has_started_through_mpi_gets_the_line_too(network, folder):
    ranks = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 LOCAL_RANK=0"
    (folder / "train.sh").write_text(f"for _ in 1 2; do {ranks} python {WORKER} & done; wait")
    node = network.start("node", "bash", "train.sh").prints(": training", 2).terminate()
    assert node.ends("interrupted", 143) == "nothing was saved: MPI starts ranks where we cannot reach them"
    assert node.log.count("not protected") == 1


LAUNCHER_SCRIPT = """
import os, subprocess, sys
rank = subprocess.Popen([sys.executable, "rank.py"], env={**os.environ, "LOCAL_RANK": "0"})
print("the rank exited with", rank.wait(), flush=True)
"""
RANK_SCRIPT = """
import atexit, os, time
def linger():
    print("finishing", flush=True)
    while not os.path.exists("go"):
        time.sleep(0.01)
atexit.register(linger)
from hyperpod_graceful_rank import should_stop
should_stop()
"""


def test_a_launcher_that_was_held_goes_on_if_its_ranks_reach_their_end(network, folder):
    (folder / "launcher.py").write_text(LAUNCHER_SCRIPT)
    (folder / "rank.py").write_text(RANK_SCRIPT)
    node = network.start("node", "bash", "-c", "python launcher.py && echo went on", env=ALWAYS)
    node.prints("finishing").terminate().prints("finish their step and save")
    network.touch("go")
    node.ends("completed", 0)
    assert "the rank exited with 0\nwent on" in node.log


def test_an_error_in_one_handler_costs_one_line_and_the_ranks_are_still_served(agent, folder):
    broken = changed_patch(folder, "supervisor/ranks.py", "self._protection.entered_loop(", "1 / 0 and (")
    (folder / "train.py").write_text(f"{RANK_SCRIPT}print(': training', flush=True)\nraise KeyError('lr')")
    job = agent("train.py", ranks=1, **broken).touch("go").start().reaches("faulted")
    assert (job.terminate().exit_code(), closing(job.log)[2]) == (1, "rank 0 raised KeyError: 'lr'")
    assert "an error in hyperpod-graceful while handling Loop (ZeroDivisionError" in job.log


LOGGING_SCRIPT = """
import logging, logging.config
from hyperpod_graceful_patch import log
log.debug("before")
logging.config.dictConfig({"version": 1, "disable_existing_loggers": True})
logging.disable(logging.CRITICAL)
with log.suppress(KeyError):
    {}["swallowed"]
ours = [name for name in logging.root.manager.loggerDict if "graceful" in name]
print("root:", logging.root.handlers, logging.root.level, ours)
"""


@pytest.mark.parametrize("level", ["debug", ""])
def test_the_debug_log_shows_decisions_and_swallowed_errors_and_leaves_the_scripts_logging(folder, level):
    environ = {**training_environ(folder), variables.LOG: level, "LOCAL_RANK": "0"}
    done = launch("python", "-c", LOGGING_SCRIPT, env=environ)
    assert "root: [] 30 []" in done.stdout
    for words in ("is a rank", "gives Outcome(name='completed'", "KeyError: 'swallowed'"):
        assert (words in done.stderr) == bool(level), done.stderr


@pytest.mark.parametrize("launcher", ["hyperpodrun", "torchrun"])
@pytest.mark.parametrize("when", long_except(["training", "installing"], "training"))
def test_an_image_whose_python_is_not_on_the_path(network, folder, launcher, when):
    (folder / "bin").mkdir()
    for program in ("sleep", "rm", "sed", "tee"):
        (folder / "bin" / program).symlink_to(shutil.which(program))
    script = f"echo installing; PATH={training_environ(folder)['PATH']}; until [ -e go ]; do sleep 0.05; done"
    options = f"--rdzv-conf resource_config_dir={folder}" * (launcher == "hyperpodrun")
    script += f"; {launcher} {options} {WORKER} --save=0 2>&1 | tee log; echo went on"
    entrypoint = Path(hyperpod_graceful_patch.__file__).parent / "launch.sh"
    command = ("env", f"PATH={folder}/bin", "/bin/sh", entrypoint, shutil.which("bash"), "-c", script)
    node = network.start("node", *command, stock=True, env=ALWAYS if launcher == "torchrun" else {})
    if when == "installing":
        node.prints("installing").terminate().ends("idle", 0 if launcher == "hyperpodrun" else 143)
        return
    network.touch("go")
    if launcher == "hyperpodrun":
        node.prints("Uvicorn running").wait(lambda: node.exec(sys.executable, "-c", START) == 0, "/start")
    node.prints(": training").terminate().ends("interrupted", 143)
    assert "saved after 1 signal" in node.log and "went on" not in node.log
