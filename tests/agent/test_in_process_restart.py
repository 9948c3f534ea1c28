import pytest

from tests.support.agent import PROGRAMS

pytestmark = [pytest.mark.matrix, pytest.mark.since_1_1]

TABLE = {"ipVersion": "1", "rankIps": [{"rank": 0, "ip": "127.0.0.1"}]}


@pytest.fixture
def launch(agent, folder):
    def with_files(*names, **options):
        for name in names:
            (folder / name).touch()
        return agent("--inprocess-restart", PROGRAMS / "in_process.py", ranks=1, **options)

    return with_files


@pytest.mark.long
def test_workers_that_are_still_loading_are_idle(launch):
    launch("stay-loading").prints("worker: loading").terminate().ends("idle", 0)


def test_a_spare_is_idle_at_once_even_if_its_waiting_workers_ignore_the_signal(launch):
    launch("ignore", run=["--drain-timeout=1h"]).reaches("ready").terminate().ends("idle", 0)


@pytest.mark.long
def test_a_worker_that_crashes_before_any_start_has_failed(launch):
    job = launch("stay-loading", "crash").prints("worker: loading")
    (job.folder / "stay-loading").unlink()
    job.wait(lambda: not job.has_workers(), "the crash")
    job.terminate().ends("failed", 3)


def test_running_workers_save(launch):
    job = launch().trains(**TABLE)
    job.terminate().ends("interrupted", 143)
    assert "worker: saved" in job.log


@pytest.mark.long
def test_paused_workers_were_interrupted(launch):
    launch().trains(**TABLE).stop().reaches("ready").terminate().ends("interrupted", 143)


def test_a_fault_that_a_worker_reported_is_a_failure_even_after_the_pause(launch):
    job = launch("fault").trains(**TABLE).reaches("faulted").stop().reaches("ready")
    assert "WorkerReportedFault" in job.terminate().ends("failed", 1)


@pytest.mark.long
def test_a_crash_is_a_failure_even_after_new_workers_have_started(launch):
    job = launch().trains(**TABLE).touch("crash").reaches("faulted")
    (job.folder / "crash").unlink()
    job.stop().reaches("ready").terminate().ends("failed", 3)


@pytest.mark.long
def test_the_same_workers_can_complete_a_later_attempt(launch):
    job = launch("fault").trains(**TABLE).reaches("faulted").stop().trains(faultCount=1, **TABLE)
    job.touch("finish").reaches("completed").terminate().ends("completed", 0)
    assert job.log.count("worker: loading") == 1
