"""Each fault that the product cures, shown once on the agent alone; and what must stay the same."""

import json

import pytest

from tests.support.agent import PROGRAMS, WORKER


def test_a_completed_job_ends_with_two_tracebacks_and_one(agent):
    job = agent(WORKER, "--finish", stock=True).start().reaches("completed").terminate()
    assert job.exit_code() == 1
    assert "CancelledError" in job.log
    assert "SignalException" in job.log


@pytest.mark.long
def test_a_checkpoint_longer_than_the_shutdown_timeout_is_lost(agent):
    job = agent("--shutdown-timeout=1", WORKER, "--save=40", stock=True).trains().terminate()
    assert job.exit_code() == 1
    assert "saved" not in job.log


@pytest.mark.long
def test_dataloader_workers_are_killed_and_the_checkpoint_is_lost(agent):
    job = agent(PROGRAMS / "loader.py", stock=True).trains().terminate()
    assert job.exit_code() == 1
    assert "DataLoader worker" in job.log
    assert ": saved" not in job.log


@pytest.mark.long
def test_a_worker_behind_a_script_is_not_waited_for(agent, folder):
    (folder / "worker.sh").write_text('python "$@"; true')
    # With an hour's timeout, the agent leaves before the save only if it does not wait for it.
    words = ("--shutdown-timeout=3600", "--no-python", "bash", "worker.sh", WORKER, "--save=0")
    job = agent(*words, "--save-until=go", stock=True).trains().terminate()
    assert job.exit_code() == 1
    assert job.log.count("got SIGTERM") >= 2
    assert "saved" not in job.log


@pytest.mark.long
def test_a_running_post_train_script_is_killed(agent):
    post = (f"--post-train-script={WORKER}", "--post-train-args=--name post --finish-on=go")
    job = agent(*post, WORKER, "--finish", stock=True).start().prints("post: training").terminate()
    assert job.exit_code() == 1
    assert job.processes() == []
    assert "post: finished" not in job.log


@pytest.mark.long
def test_a_script_for_elastic_events_loses_its_checkpoint(agent):
    job = agent(PROGRAMS / "elastic.py", ranks=1, stock=True).trains().terminate()
    assert job.exit_code() == 1
    assert "saved" not in job.log


@pytest.mark.long
def test_shutdown_passes_off_unfinished_training_as_a_success(agent):
    job = agent(WORKER, stock=True).trains()
    job.api.call("POST", "/shutdown")
    assert job.exit_code() == 0


def test_with_no_termination_restarts_elastic_stops_and_answers_are_the_same(agent, folder):
    def transcript(job):
        def status():
            code, body = job.api.call("GET", "/status")
            answer = json.loads(body)
            return code, {**answer, "transitions": list(answer["transitions"])}

        job.reaches("ready")
        seen = [status(), job.api.call("POST", "/start", {"rank": "x"}), job.api.call("GET", "/nowhere")]
        seen += [job.trains().reaches("running") and status(), job.stop().reaches("ready") and status()]
        job.trains(faultCount=1).stop(is_graceful=True, timeout=30).reaches("ready")
        seen += [status(), job.log.count("got SIGUSR1"), job.log.count("saved after 1 signal")]
        job.trains(faultCount=2).touch(f"go-{job.stock}").reaches("completed")
        return [*seen, status()]

    jobs = [agent(WORKER, "--save=0.2", f"--finish-on=go-{stock}", stock=stock) for stock in (True, False)]
    theirs, ours = map(transcript, jobs)
    assert ours == theirs
    assert ours[-3:-1] == [2, 2]
