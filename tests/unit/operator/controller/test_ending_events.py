import json
from dataclasses import replace

import pytest

from hyperpod_graceful.controller.ending_events import ending_event, event_key, plan
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.endings import ANNOTATION, Ending, read_ending, stored
from hyperpod_graceful.model.jobs import Job

ENDING = Ending(
    "id", "pod-0", 5.0, "interrupted", 143, "8 of 8 workers exited after SIGTERM", 4.2, "SIGTERM", 0, 1
)


def read(message, code=1):
    return read_ending(
        "pod", {"containerID": "c://1", "exitCode": code, "message": message, "reason": "OOMKilled"}, 0
    )


@pytest.mark.parametrize(
    "message", [None, "", "Killed", "[]", '{"outcome": "great"}', '{"outcome": []}', "[" * 4000]
)
def test_a_container_with_no_record_is_unknown(message):
    ending = read(message, 137)
    assert (ending.outcome, ending.exit, ending.is_bad) == ("unknown", 137, True)
    assert "OOMKilled" in ending.detail


def test_a_record_is_the_pods_own_word():
    ending = read(
        json.dumps(
            {"outcome": "failed", "exit": 0, "detail": "a\n\x1bb", "seconds": float("nan"), "rank": "x"}
        )
    )
    assert (ending.exit, ending.detail, ending.seconds, ending.rank) == (1, "a  b", None, None)


def test_events_written_as_version_one_stay_readable_whatever_is_added():
    row = '{"id":"i","pod":"p","at":1,"outcome":"idle","exit":0,"detail":"d","seconds":0.1,"later":1}'
    event = {"metadata": {"annotations": {"hyperpod-graceful/endings": f'{{"v":1,"endings":[{row}]}}'}}}
    assert stored(event) == [Ending("i", "p", 1, "idle", 0, "d", 0.1)]


def test_five_thousand_pods_take_a_few_events_and_none_is_left_out():
    job, groups = Job(HYPERPOD.name, "team", "job", "uid", size=5000), {}
    for rank in range(5000):
        ending = replace(
            ENDING, id=f"{rank:012}", pod=f"a-long-job-name-workers-5df4585b48-{rank}", rank=rank
        )
        groups.setdefault(event_key(job, ending), []).append(ending)
    events = [ending_event(job, key, endings) for key, endings in groups.items()]
    assert len(events) == 13
    assert sum(len(stored(event)) for event in events) == 5000


def test_an_event_never_outgrows_its_annotation_and_no_ending_is_dropped_for_that():
    job, events = Job(HYPERPOD.name, "team", "job", "uid", size=200), {}
    endings = [replace(ENDING, id=str(number), detail="é" * 400) for number in range(600)]
    for batch in (endings[:250], endings[200:]):
        for event, _ in plan(job, list(events.values()), batch):
            events[event["metadata"]["name"]] = {
                **event,
                "metadata": {**event["metadata"], "resourceVersion": "1"},
            }
    assert max(len(event["metadata"]["annotations"][ANNOTATION]) for event in events.values()) < 256 * 1024
    kept = [ending for event in events.values() for ending in stored(event)]
    assert sorted(kept, key=lambda ending: int(ending.id)) == endings


def test_a_command_that_ended_before_the_agent_is_named_with_its_last_lines():
    closing = '[hyperpod-graceful] outcome=failed exit=1 detail="the command ended before the agent started"'
    end = {"containerID": "c://1", "exitCode": 1, "reason": "Error"}
    ending = read_ending("pod", {**end, "message": f"Collecting x\n\x1b[31mERROR: no x\n{closing}\n"}, 0)
    assert ending.detail == "the command ended before the agent started (exit 1)"
    assert (ending.failure.kind, ending.failure.lines) == ("command", ("Collecting x", " [31mERROR: no x"))
    assert "ERROR" not in json.dumps(ending_event(Job(HYPERPOD.name, "team", "job"), "name", [ending]))


@pytest.mark.parametrize(
    ("policy", "condition", "keeps"),
    [("None", "Complete", True), ("OnlyComplete", "Failed", True), ("OnlyComplete", "Completed", False)],
)
def test_a_job_is_finished_whatever_else_is_true(policy, condition, keeps):
    conditions = [{"type": each, "status": "True"} for each in ("Running", condition)]
    body = {"spec": {"runPolicy": {"cleanPodPolicy": policy}}, "status": {"conditions": conditions}}
    job = HYPERPOD.read_job({"metadata": {"name": "j", "namespace": "n", "uid": "u"}, **body})
    assert (job.finished, job.keeps_pods) == (True, keeps)
