import contextlib
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.agent import WORKER
from tests.support.closing import closing

pytestmark = pytest.mark.matrix


def test_a_completed_job_ends_with_zero_after_a_real_lifespan_shutdown(agent, folder):
    job = agent(WORKER, "--finish", env={"HYPERPOD_GRACEFUL_RECORD": str(folder / "record")})
    job.start().reaches("completed").terminate()
    assert job.ends("completed", 0) == "2 of 2 workers finished"
    assert "Application shutdown complete" in job.log
    record = json.loads((folder / "record").read_text())
    assert record.items() >= {"v": 1, "outcome": "completed", "exit": 0, "cause": "SIGTERM"}.items()
    assert f'seconds={record["seconds"]} detail="{record["detail"]}"' in job.log


def test_a_spare_ends_idle_even_with_a_client_that_never_finishes_its_request(agent):
    job = agent(WORKER).reaches("ready")
    with socket.create_connection(("127.0.0.1", job.api.port)) as client:
        client.sendall(b"GET /status HTTP/1.1\r\n")
        job.terminate(signal.SIGINT).ends("idle", 0)
    assert "Application shutdown complete" in job.log


def test_an_agent_that_is_still_importing_torch_ends_idle(agent):
    job = agent(WORKER)

    def has_loaded_torch(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return any("libtorch" in entry.path for entry in process.memory_maps())

    job.wait(lambda: any(map(has_loaded_torch, job.processes())), "torch's libraries")
    job.terminate().ends("idle", 0)


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [(3, 3, "exited with code 3"), pytest.param(-9, 137, "died of SIGKILL", marks=pytest.mark.long)],
)
def test_a_failed_worker_gives_its_code_even_after_stop(agent, how, code, words):
    job = agent(WORKER, f"--fail={how}").start().reaches("faulted")
    assert re.search(rf"(code|exitcode\\?\":) {how}\b", job.api.call("GET", "/status")[1].decode())
    assert job.stop().reaches("ready").terminate().ends("failed", code) == f"rank 1 {words}"


def test_only_the_latest_attempt_counts_and_no_log_of_an_earlier_one_stays_open(agent, folder):
    tee = ("--tee=3", f"--log_dir={folder}/logs")
    job = agent(*tee, WORKER, "--fail=3", "--first-attempt-only").start().reaches("faulted").stop()
    job.start(faultCount=1).reaches("completed").stop().reaches("ready")
    assert [file.path for file in job.itself.open_files() if "/logs/" in file.path] == []
    job.terminate().ends("completed", 0)


@pytest.mark.long
def test_a_log_rule_fault_gives_one(agent, folder):
    rule = {"name": "Hang", "logPattern": "never", "expectedStartCutOffInSeconds": "1"}
    job = agent("--tee=3", f"--log_dir={folder}/logs", WORKER).trains(log_monitoring_configuration=[rule])
    assert "fault" in job.reaches("faulted").terminate().ends("failed", 1)


def test_no_worker_line_is_lost(agent, folder):
    job = agent("--tee=3", f"--log_dir={folder}/logs", WORKER, "--save=0", "--lines=5000", ranks=4)
    job.trains().terminate().ends("interrupted", 143)
    assert len(set(re.findall(r"rank \d: line \d+\n", job.log))) == 4 * 5000


@pytest.mark.long
def test_a_failed_worker_is_never_taken_for_a_success_at_the_fastest_poll(agent, folder):
    (folder / "quick.sh").write_text('[ "$LOCAL_RANK" != 5 ] || exit 3')
    job = agent("--monitor-interval=0.0005", "--no-python", "sh", "quick.sh", ranks=8)
    for attempt in range(40):
        job.start(faultCount=attempt)
        job.wait(lambda: job.api.state() in ("faulted", "completed"), "the attempt's end")
        assert job.api.state() == "faulted"
        job.stop()
    assert job.reaches("ready").terminate().ends("failed", 3) == "rank 5 exited with code 3"


def test_orphans_are_reaped(agent, folder):
    (folder / "orphan.sh").write_text(
        "(sleep 600 & echo $! >orphan.new; mv orphan.new orphan); exec sleep 600"
    )
    job = agent("--no-python", "sh", "orphan.sh", ranks=1).start()
    job.wait((folder / "orphan").exists, "the orphan")
    orphan = psutil.Process(int((folder / "orphan").read_text()))
    job.wait(lambda: orphan.ppid() == job.process.pid, "its adoption")
    orphan.kill()
    job.wait(lambda: not psutil.pid_exists(orphan.pid), "the zombie to go")
    job.terminate().ends("interrupted", 143)


@pytest.mark.long
def test_a_workers_traceback_stays_visible(agent, folder):
    (folder / "broken.py").write_text("raise KeyError('lr')")
    job = agent("broken.py", ranks=1).start().reaches("faulted").terminate()
    assert job.exit_code() == 1
    assert job.log.count("Traceback") == 1
    assert "KeyError: 'lr'" in job.log


def test_an_unexpected_crash_of_the_agent_stays_visible(agent):
    job = agent("--no-python", "no-such-program").start()
    assert job.exit_code() == 1
    assert "FileNotFoundError" in job.log
    assert "CancelledError" not in job.log
    assert "outcome=" not in job.log


@pytest.mark.long
def test_workers_started_with_run_path_drain_too(agent):
    job = agent("--run-path", WORKER, "--save=0.2", ranks=1).trains()
    assert job.terminate().exit_code() == 143, job.tail
    assert "saved after 1 signal" in job.log


def test_a_start_that_races_sigterm_is_either_an_attempt_or_not_taken(agent):
    job = agent(WORKER, "--save=0", env={"HYPERPOD_GRACEFUL_LOG": "debug"}).reaches("ready")
    job.terminate(signal.SIGSTOP).terminate()  # So the agent cannot hear of it before the /start.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(job.api.start)
        job.prints("tells the parent StateChanged(state='running'").terminate(signal.SIGCONT)
        code = job.exit_code()
    has_begun = "to AgentState.RUNNING" in job.log
    assert (closing(job.log)[0], code) == (("interrupted", 143) if has_begun else ("idle", 0)), job.tail
