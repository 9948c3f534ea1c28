"""The warnings about pods that will end as stock."""

from dataclasses import replace

import pytest

from hyperpod_graceful.cluster import background
from tests.support.jobs import ours
from tests.support.operator_harness import JOB, eventually, http_answer, play

ELSEWHERE = {"matchLabels": {"team": "another"}}


@pytest.mark.parametrize(
    ("enabled", "config", "warned"),
    [
        ("true", {}, ["a"]),
        ("false", {}, []),
        ("true", {"injecting": False}, []),
        ("true", {"namespace_selector": ELSEWHERE}, []),
    ],
)
def test_a_pod_that_should_have_been_injected_gets_one_warning(enabled, config, warned):
    async def scenario(start, _):
        harness = start([], job=replace(JOB, annotations=ours(enabled=enabled)), **config)
        harness.change("a", injected=False)
        harness.change("a", running=False)
        await background.settle(60)
        assert [event["involvedObject"]["name"] for event in harness.events("InjectionMissed")] == warned

    play(scenario)


def test_an_agent_without_the_patch_is_named(monkeypatch):
    monkeypatch.setattr("hyperpod_graceful.controller.controller._ROUND_SECONDS", 0.01)

    async def scenario(start, sidecars):
        sidecars.answers = {"b": [http_answer({"v": 1, "agent": "unpatched"})]}
        harness = start("ab")
        await harness.controller.reporter.close(0)
        background.spawn(harness.controller.run_rounds(), awaited=False)
        (event,) = await eventually(lambda: harness.events("AgentUnpatched"))
        assert "pod b runs without the patch" in event["message"]

    play(scenario)
