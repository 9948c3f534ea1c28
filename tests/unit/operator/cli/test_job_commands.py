"""`status`, `wait` and `checkpoint`, through the real client, against objects that each test sets up."""

import json
import time
from dataclasses import replace

import pytest
import yaml

from hyperpod_graceful.cli import connection, wait
from hyperpod_graceful.cli.main import main
from hyperpod_graceful.cli.output import duration
from hyperpod_graceful.model.endings import ANNOTATION, Ending, store
from hyperpod_graceful.model.reports import (
    Attempt,
    Dropped,
    FirstFailure,
    Gap,
    Report,
    report_body,
    report_name,
)
from hyperpod_graceful.status.pod_rows import MOST_LOGS, Row, ended_row, merge
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import Checkpoint, Incident, Protection, SaveResult
from hyperpod_graceful_patch.variables import TRAINER
from tests.support.fake_api import FakeApi

JOBS, REPORTS = "hyperpodpytorchjobs", "jobreports"
NIGHT = 1767582727.0  # 2026-01-05T03:12:07Z
FAILURE = FirstFailure(
    *("exception", "raised OSError", "OSError: shard 17 is truncated", "llama-1", NIGHT, 60.0),
    rank=13,
    lines=("  File train.py, line 3", "OSError: shard 17 is truncated"),
    node="hyperpod-i-0a1b",
)
SAVED = Checkpoint(41200, "/fsx/llama/checkpoint-41200", 12.5, NIGHT - 387)
RUNNING = Report("team", "llama", "uid", NIGHT - 7980, verdict="running")
COMPLETED = replace(RUNNING, verdict="completed", finished=NIGHT)
FAILED = replace(
    RUNNING,
    verdict="failed",
    finished=NIGHT,
    gone=NIGHT,
    first_failure=FAILURE,
    protection=Protection(True, "transformers"),
    attempt_count=3,
    attempts=(Attempt(3, "key", 2, NIGHT - 60, NIGHT, "failed", failure=FAILURE, resumed_step=41200),),
    checkpoints=(SAVED,),
    endings=(Ending("c1", "llama-1", NIGHT, "failed", 1, "rank 13 raised OSError", 0.1, "SIGTERM", 1, 3),),
)


def job(*conditions, uid="uid", name="llama"):
    metadata = {"name": name, "namespace": "team", "uid": uid, "creationTimestamp": "2026-01-05T04:00:00Z"}
    return {
        "metadata": metadata,
        "status": {"conditions": [{"type": c, "status": "True"} for c in conditions]},
    }


def pod(name, injected=True):
    sidecar = {"name": "hyperpod-graceful", "env": [{"name": TRAINER, "value": "trainer"}]}
    return {
        "metadata": {"name": name, "namespace": "team", "uid": name, "labels": {"HPJob": "llama"}},
        "spec": {"containers": [{"name": "trainer"}], "initContainers": [sidecar] if injected else []},
        "status": {"containerStatuses": [{"name": "trainer", "state": {"running": {}}}]},
    }


def event(annotations, uid="uid", at="2026-01-05T03:00:00Z", **more):
    metadata = {"namespace": "team", "annotations": annotations}
    subject = {"name": "llama", "uid": uid}
    return {"metadata": metadata, "involvedObject": subject, "firstTimestamp": at, "message": "", **more}


def ended(*endings, **more):
    """An Event with endings, each (node rank, attempt, outcome), in the order in which they came."""
    rows = [
        Ending(f"c{at}", f"llama-{rank}", NIGHT + at, outcome, detail="why", rank=rank, attempt=attempt)
        for at, (rank, attempt, outcome) in enumerate(endings)
    ]
    return event({ANNOTATION: store(rows)}, **more)


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "PERIOD", 0.01)
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    with FakeApi(tmp_path / "kubeconfig") as server:
        yield server
        server.shutdown()
    monkeypatch.undo()
    time.tzset()


@pytest.fixture
def cli(api, capsys):
    def run(words, code=0):
        assert main(["--kubeconfig", str(api.kubeconfig), *words.split()]) == code
        return capsys.readouterr()

    return run


def hold(api, *reports, jobs=(), pods=(), events=()):
    api.objects.update(
        {REPORTS: [*map(report_body, reports)], JOBS: [*jobs], "pods": [*pods], "events": [*events]}
    )


def script(api, *steps):
    """Takes one step before each request for the job. A step may give a status to answer with."""
    remaining = iter(steps)
    api.before_each = lambda kind: next(remaining, lambda: None)() if kind == JOBS else None


def nothing():
    return None


def test_the_first_lines_say_why_a_job_that_is_gone_failed(api, cli):
    hold(api, FAILED)
    out, err = cli("status llama")
    assert out.splitlines()[:4] == [
        "llama  failed after 2h13m, 3 attempts",
        "first failure: rank 13 on llama-1 (node hyperpod-i-0a1b) at 2026-01-05 03:12:07",
        "  OSError: shard 17 is truncated",
        "last checkpoint: step 41200, /fsx/llama/checkpoint-41200 (2026-01-05 03:05:40)",
    ]
    assert out.index("File train.py, line 3") < out.index("ATTEMPT") < out.index("POD  ")
    assert err == ""


def test_the_right_to_read_another_kind_is_missed_only_where_a_report_shows_one(api, cli):
    api.objects["jobsets"], api.refusals["jobsets"] = [], 403
    hold(api, FAILED)
    assert cli("status").err == cli("status llama").err == ""
    hold(api, FAILED, replace(FAILED, uid="other", kind="JobSet"))
    assert "you may not read jobsets" in cli("status").err
    assert cli("status jobset/llama").err.count("you may not read") == 1


def test_json_and_yaml_hold_the_verdict_and_the_first_failure(api, cli):
    hold(api, FAILED)
    data = json.loads(cli("status hyperpodpytorchjob.sagemaker.amazonaws.com/llama -o json").out)
    assert yaml.safe_load(cli("status llama -o yaml").out) == data
    assert (data["verdict"], data["exists"], data["attemptCount"]) == ("failed", False, 3)
    assert data["firstFailure"] == {
        "kind": "exception",
        "rank": 13,
        "pod": "llama-1",
        "node": "hyperpod-i-0a1b",
        "at": "2026-01-05T03:12:07Z",
        "message": FAILURE.message,
        "lines": list(FAILURE.lines),
    }
    assert [(each["number"], each["resumedStep"]) for each in data["attempts"]] == [(3, 41200)]
    assert [(row["pod"], row["outcome"]) for row in data["pods"]] == [("llama-1", "failed")]


def test_what_is_at_risk_or_missing_is_said(api, cli):
    unprotected = Protection(False, warnings=("no handler for SIGTERM",))
    report = replace(
        RUNNING, protection=unprotected, gaps=(Gap(NIGHT, NIGHT + 9),), dropped=Dropped(endings=155)
    )
    events = [
        event({}, type="Normal", message="saved"),
        event({}, type="Warning", message="mind \x1b[2Jthis"),
    ]
    hold(api, report, jobs=[job("Running")], events=events)
    out = cli("status llama").out
    for text in (
        "not protected",
        "Warning: no handler",
        "Warning: mind  [2Jthis",
        "03:12:16",
        "dropped 155 endings",
    ):
        assert text in out
    assert "Warning: saved" not in out


def test_the_check_of_a_resume_and_each_incident_show_once(api, cli):
    incidents = (Incident("checkpoint-passed-by", "it differs"), Incident("save-failed", "disk full"))
    attempt = replace(FAILED.attempts[0], resume_check="checked", incidents=incidents)
    hold(api, replace(FAILED, attempts=(attempt,)), events=[event({}, message="attempt 3: disk full")])
    out = cli("status llama").out
    for line in ("last resume: attempt 3, from step 41200: checked", "Warning: attempt 3: it differs"):
        assert line in out.splitlines()
    assert out.count("disk full") == 1
    (data,) = json.loads(cli("status llama -o json").out)["attempts"]
    assert (data["resumeCheck"], data["incidents"]) == ("checked", [vars(each) for each in incidents])
    hold(api, FAILED)
    assert "from step 41200: not checked" in cli("status llama").out


def test_a_time_beyond_any_calendar_does_not_crash(api, cli):
    hold(api, replace(FAILED, first_failure=replace(FAILURE, at=9e14)))
    assert "at an unknown time" in cli("status llama").out


def test_a_name_that_is_used_again_shows_the_new_job_and_lists_the_old_report(api, cli):
    hold(api, FAILED, jobs=[job("Running", uid="second")], events=[ended((0, 1, "failed"))])
    data = json.loads(cli("status llama -o json").out)
    assert (data["verdict"], data["firstFailure"], data["pods"]) == ("running", None, [])
    rows = [line.split()[:-1] for line in cli("status").out.splitlines()[1:]]
    assert rows == [
        [report_name(FAILED), "failed", "yes", "3", "step", "41200"],
        ["llama", "running", *"---"],
    ]
    assert cli(f"status {report_name(FAILED)}").out.startswith("llama  failed after")


def test_of_jobs_that_are_gone_the_latest_shows(api, cli):
    hold(api, replace(COMPLETED, uid="second", created=NIGHT), FAILED)
    assert cli("status llama").out.startswith("llama  completed")
    hold(
        api, events=[ended((0, 1, "completed"), uid="b", at="2026-01-05T04:00:00Z"), ended((0, 1, "failed"))]
    )
    assert cli("status llama").out.startswith("llama  completed")


def test_all_namespaces_are_listed_only_on_request(api, cli):
    hold(api, replace(FAILED, namespace="other"))
    assert cli("status") == ("", "hyperpod-graceful: no jobs in namespace team; -A looks in all\n")
    assert cli("status -A").out.splitlines()[1].split()[:3] == ["other", "llama", "failed"]
    assert [each["namespace"] for each in json.loads(cli("status -A -o json").out)["jobs"]] == ["other"]


@pytest.mark.parametrize(
    ("endings", "verdict"),
    [
        ([(0, 1, "completed"), (1, 1, "completed"), (None, None, "idle")], "completed"),
        ([(1, 1, "failed"), (0, 2, "completed"), (1, 2, "completed")], "completed"),
        ([(2, 1, "interrupted"), (0, 2, "completed"), (1, 2, "completed")], "completed"),
        ([(1, 1, "failed"), (0, 1, "completed")], "failed"),
        ([(0, 1, "interrupted"), (1, 1, "completed")], "deleted"),
        ([(0, 1, "completed"), (None, None, "unknown")], "deleted"),
        ([(None, None, "idle")], "deleted"),
    ],
)
def test_with_no_crd_the_events_give_the_verdict(api, cli, endings, verdict):
    hold(api, events=[ended(*endings)])
    api.refusals[REPORTS] = 404
    out, err = cli("wait llama", code=int(verdict != "completed"))
    assert out.startswith(f"llama  {verdict}\n") and "no JobReport CRD" in err
    assert cli("status").out.splitlines()[1].split()[:2] == ["llama", verdict]


@pytest.mark.parametrize(("dropped", "pods"), [(0, ["llama-1"]), (1, ["llama-0", "llama-1"])])
def test_events_add_endings_only_to_a_report_that_has_dropped_some(api, cli, dropped, pods):
    hold(api, replace(FAILED, dropped=Dropped(endings=dropped)), events=[ended((0, 3, "interrupted"))])
    assert [row["pod"] for row in json.loads(cli("status llama -o json").out)["pods"]] == pods


def test_an_ending_shows_once_and_a_restarted_pod_twice():
    (ending,) = FAILED.endings
    assert merge([ended_row(ending)], [ending]) == [ended_row(ending)]
    assert merge([Row("llama-1", 1, "running")], [ending]) == [
        ended_row(ending),
        Row("llama-1", 1, "running"),
    ]


def test_a_large_job_costs_few_logs_and_its_odd_pod_shows(api, cli):
    pods = [*(pod(f"llama-{number}") for number in range(99)), pod("odd", injected=False)]
    hold(api, RUNNING, jobs=[job("Running")], pods=pods)
    out = cli("status llama").out
    assert sum(path.endswith("/log") for path in api.requests) == MOST_LOGS
    assert "not-injected" in out and "and 80 up; --all-pods shows them all" in out
    assert len(json.loads(cli("status llama -o json").out)["pods"]) == 100
    assert cli("status llama --all-pods").out.count("attempt 1 as node rank 7") == 99


@pytest.mark.parametrize(("nodes", "states"), [(12, {"running"}), (11, {"running", "up"})])
def test_a_pod_whose_log_is_not_read_is_running_only_if_it_cannot_be_a_spare(api, cli, nodes, states):
    report = replace(RUNNING, attempts=(Attempt(1, "key", nodes, NIGHT),))
    hold(api, report, jobs=[job("Running")], pods=[pod(f"llama-{number}") for number in range(12)])
    assert {row["state"] for row in json.loads(cli("status llama -o json").out)["pods"]} == states


@pytest.mark.parametrize("command", ["status", "wait", "checkpoint"])
def test_a_misspelt_name_gets_a_suggestion(api, cli, command):
    hold(api, FAILED)
    assert "did you mean llama?" in cli(f"{command} lama", code=2).err
    assert "is not the name of a job" in cli(f"{command} ../pods", code=2).err


@pytest.mark.parametrize(("words", "code"), [("status", 0), ("wait --timeout 50ms", 124), ("checkpoint", 1)])
def test_a_job_that_is_not_enabled_is_told_how_to_be(api, cli, words, code):
    hold(api, jobs=[job("Running")], pods=[pod("llama-0", injected=False)])
    assert 'annotate it with hyperpod-graceful/enabled: "true"' in cli(f"{words} llama", code).err


def test_a_job_with_no_pods_and_no_report_gets_that_hint_unless_it_is_annotated(api, cli):
    failed = job("Failed")
    hold(api, jobs=[failed])
    assert "If it is not enabled, annotate it" in cli("status llama").err
    failed["metadata"]["annotations"] = {"hyperpod-graceful/enabled": "true"}
    assert cli("status llama").err == ""


@pytest.mark.parametrize("kind", [JOBS, "pods", "events"])
def test_a_missing_right_is_named_and_the_report_still_shows(api, cli, kind):
    hold(api, FAILED)
    api.refusals[kind] = 403
    out, err = cli("status llama")
    assert FAILURE.message in out and f"you may not read {kind} in namespace team; ask" in err


@pytest.mark.parametrize(("words", "code"), [("status", 1), ("status llama", 1), ("wait llama", 2)])
def test_with_no_right_at_all_there_is_no_verdict(api, cli, words, code):
    api.refusals = dict.fromkeys(api.objects, 403)
    out, err = cli(words, code)
    assert out == "" and f"you may not read {JOBS}" in err


def test_watch_prints_each_change_once(api, cli, monkeypatch):
    steps = iter([nothing, lambda: hold(api, FAILED), nothing])

    def pause(_):
        if not (step := next(steps, None)):
            raise KeyboardInterrupt
        step()

    monkeypatch.setattr(connection.Poller, "pause", pause)
    hold(api, RUNNING, jobs=[job("Running")])
    documents = yaml.safe_load_all(cli("status llama -w -o yaml", code=130).out)
    assert [each["verdict"] for each in documents] == ["running", "failed"]


@pytest.mark.parametrize(
    ("report", "code"), [(COMPLETED, 0), (FAILED, 1), (replace(RUNNING, verdict="deleted"), 1)]
)
def test_wait_answers_for_a_job_that_is_already_gone(api, cli, report, code):
    hold(api, report)
    assert json.loads(cli("wait llama -o json", code).out)["verdict"] == report.verdict


def test_wait_rides_out_a_restart_and_an_expired_token(api, cli):
    hold(api, RUNNING, jobs=[job("Running")])
    restart = [lambda status=status: status for status in (503, 500, 403, 404)]
    end = lambda: hold(api, COMPLETED, jobs=[job("Running", "Completed")])  # noqa: E731
    script(api, nothing, *restart, nothing, lambda: api.log_in("second"), nothing, nothing, end)
    out, err = cli("wait llama")
    assert out.startswith("llama  completed") and "Trying again" in err


def test_wait_gives_the_report_time_to_name_the_first_failure(api, cli):
    hold(api, RUNNING, jobs=[job("Running", "Failed")])
    script(api, nothing, nothing, lambda: hold(api, FAILED))
    assert FAILURE.message in cli("wait llama", code=1).out


def test_wait_does_not_take_a_later_job_of_that_name_for_this_one(api, cli):
    hold(api, RUNNING, jobs=[job("Running")])
    script(api, nothing, lambda: hold(api, FAILED, jobs=[job("Completed", uid="second")]))
    assert cli("wait llama", code=1).out.startswith("llama  failed")


@pytest.mark.parametrize(("conditions", "code"), [(["Completed"], 0), ([], 1)])
def test_wait_ends_although_no_operator_writes_the_report(api, cli, monkeypatch, conditions, code):
    monkeypatch.setattr(wait, "SETTLE_SECONDS", 0.1)
    hold(api, RUNNING, jobs=[job("Running")])
    script(api, nothing, lambda: hold(api, RUNNING, jobs=[job(*conditions)]), lambda: hold(api, RUNNING))
    cli("wait llama", code)


def test_wait_times_out_also_while_the_api_server_is_down(api, cli):
    api.refusals[JOBS] = 503
    assert "timed out" in cli("wait llama --timeout 100ms", code=124).err


def answers(api, in_event=False, **result):
    def on_patch(changes):
        save = SaveResult(
            changes["metadata"]["annotations"]["hyperpod-graceful/checkpoint-request"], **result
        )
        earlier = SaveResult("earlier", replace(SAVED, step=1))
        events = [event({"hyperpod-graceful/save-result": json.dumps(codec.to_json(save))})] * in_event
        hold(api, replace(RUNNING, saves=(earlier, save)), jobs=[job("Running")], events=events)

    hold(api, RUNNING, jobs=[job("Running")])
    api.on_patch = on_patch


@pytest.mark.parametrize("refusals", [{}, {REPORTS: 404}, {JOBS: 403, "pods": 403, "events": 403}])
def test_checkpoint_prints_the_answer_to_its_own_request(api, cli, refusals):
    answers(api, in_event=REPORTS in refusals, checkpoint=SAVED)
    api.refusals = refusals
    assert cli("checkpoint llama").out == "llama saved step 41200 to /fsx/llama/checkpoint-41200 in 12.5s\n"
    assert json.loads(cli("checkpoint llama -o json").out)["checkpoint"]["step"] == 41200


def test_a_train_job_whose_controller_lists_no_jobs_is_running_and_can_save(api, cli):
    def on_patch(changes):
        save = SaveResult(changes["metadata"]["annotations"]["hyperpod-graceful/checkpoint-request"], SAVED)
        hold(api, replace(RUNNING, kind="TrainJob", saves=(save,)))

    hold(api, replace(RUNNING, kind="TrainJob"))
    api.objects["trainjobs"], api.on_patch = [job()], on_patch
    assert cli("status").out.splitlines()[1].split()[:2] == ["trainjob/llama", "running"]
    assert "saved step 41200" in cli("checkpoint llama").out


def test_of_plain_jobs_only_those_that_ask_for_us_are_listed(api, cli):
    asks = job("Complete")
    asks["metadata"]["annotations"] = {"hyperpod-graceful/enabled": "true"}
    api.objects["jobs"] = [asks, job(name="backup", uid="other")]
    assert [line.split()[:2] for line in cli("status").out.splitlines()[1:]] == [["job/llama", "completed"]]
    assert cli("wait llama").out.startswith("job/llama  completed")


@pytest.mark.parametrize("command", ["status", "wait --timeout 1s"])
def test_a_plain_job_that_does_not_ask_for_us_is_told_how_to(api, cli, command):
    its_pod = pod("llama-x", injected=False)
    its_pod["metadata"]["labels"] = {"batch.kubernetes.io/job-name": "llama"}
    api.objects.update(jobs=[job()], pods=[its_pod])
    assert "needs the annotation hyperpod-graceful/enabled" in cli(f"{command} llama", code=2).err


def test_checkpoint_never_exits_0_without_a_checkpoint(api, cli):
    answers(api, refusal="no supported training loop")
    assert "llama did not save: no supported training loop" in cli("checkpoint llama", code=1).err
    api.on_patch = lambda _: None
    assert "has not answered" in cli("checkpoint llama --timeout 50ms", code=124).err
    api.on_patch = lambda _: 403
    assert "you may not annotate llama" in cli("checkpoint llama", code=1).err
    api.on_patch, api.refusals = lambda _: None, dict.fromkeys(api.objects, 403)
    assert "has been asked to save" in cli("checkpoint llama", code=3).err
    api.refusals = {}
    hold(api, FAILED)
    assert "it is failed" in cli("checkpoint llama", code=1).err


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-3, "0s"), (59.4, "59s"), (59.6, "1m"), (61, "1m1s"), (7980, "2h13m"), (9e4, "1d1h")],
)
def test_a_duration_has_its_two_largest_units(seconds, text):
    assert duration(seconds) == text
