import copy
import json
import os
import re
import subprocess

import pytest

from hyperpod_graceful.injection.limits import fit
from hyperpod_graceful.injection.pod import ENTRYPOINT, Injection, inject
from hyperpod_graceful.injection.repair import repair
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec
from tests.support.jobs import bare_pod
from tools.toolchain import ROOT

ON, SIDECAR = Settings(enabled=True), SidecarSpec("ours:1")
PODS = {
    "command": bare_pod(args=["--server-port", "9000", "train.py"]),
    "no-command": bare_pod(command=None, lifecycle={"preStop": {"sleep": {"seconds": 3}}}),
}


def injected(pod, settings=ON):
    return inject(pod, settings, SIDECAR, "token").pod


@pytest.mark.parametrize("name", PODS)
def test_the_result_is_the_golden_one(name):
    """UPDATE_GOLDEN=1 rewrites them."""
    golden = ROOT / f"tests/unit/fixtures/injected-{name}.json"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(json.dumps(injected(PODS[name]), indent=1) + "\n")
    assert injected(PODS[name]) == json.loads(golden.read_text())


@pytest.mark.parametrize("name", PODS)
def test_it_is_pure_and_idempotent_and_keeps_unknown_fields(name):
    pod = copy.deepcopy(PODS[name])
    for part in (pod, pod["metadata"], pod["spec"], pod["spec"]["containers"][0]):
        part["fromTheFuture"] = {"a": [1, None]}
    before = copy.deepcopy(pod)
    once = injected(pod)
    assert pod == before
    assert json.dumps(once).count('"fromTheFuture": {"a": [1, null]}') == 4
    again = inject(once, Settings(enabled=True, drain_timeout=99), SidecarSpec("newer:2"), "other")
    assert (again.pod, again.skipped) == (once, "already-injected")


def test_the_container_is_the_named_one_else_the_agents_else_the_first():
    pod = bare_pod(command=["sh", "-c", "cd /x && hyperpodrun a.py"])
    pod["spec"]["containers"][:0] = [{"name": name, "command": ["run.sh"]} for name in ("first", "named")]

    def launched(settings):
        result = inject(pod, settings, SIDECAR)
        return [
            c["name"] for c in result.pod["spec"]["containers"] if c["command"][:4] == ENTRYPOINT
        ], result.warnings

    assert launched(Settings(enabled=True, container="named")) == (["named"], ())
    names, (warning,) = launched(Settings(enabled=True, container="absent"))
    assert names == ["trainer"]
    assert 'no container "absent"' in warning
    pod["spec"]["containers"].pop()
    assert launched(ON) == (["first"], ())


@pytest.mark.parametrize(
    "pod",
    [
        bare_pod(spec={"volumes": [{"name": "hyperpod-graceful"}]}),
        bare_pod(volumeMounts=[{"name": "mine", "mountPath": "/hyperpod-graceful/x"}]),
    ],
)
def test_a_pod_that_the_injection_would_make_invalid_is_skipped(pod):
    result = inject(pod, ON, SIDECAR)
    assert (result.pod, result.skipped, len(result.warnings)) == (pod, "name-taken", 1)


def test_the_sidecar_is_not_root_even_in_a_root_pod_and_avoids_declared_ports():
    pod = bare_pod(spec={"securityContext": {"runAsUser": 0}}, ports=[{"containerPort": 17070}])
    (sidecar,) = injected(pod)["spec"]["initContainers"]
    assert sidecar["securityContext"]["runAsUser"] == 65532
    assert sidecar["env"][-1] == {"name": "HYPERPOD_GRACEFUL_PORT", "value": "17071"}


def test_an_impossible_port_is_not_passed_to_the_sidecar():
    (sidecar,) = injected(bare_pod(args=["--server-port=70000", "train.py"]))["spec"]["initContainers"]
    assert "HYPERPOD_GRACEFUL_AGENT_PORT" not in [entry["name"] for entry in sidecar["env"]]


def test_the_users_command_runs_even_if_the_patch_was_never_delivered():
    command = injected(bare_pod(command=["printf", "%s|", "a b", "$HOME"]))["spec"]["containers"][0][
        "command"
    ]
    done = subprocess.run(command, text=True, capture_output=True)
    assert (done.returncode, done.stdout) == (0, "a b|$HOME|")
    assert done.stderr == "[hyperpod-graceful] the patch was not delivered; running as stock\n"


def test_the_sidecars_resources_are_fitted_into_limit_ranges():
    limits = [
        {"type": "Container", "min": {"memory": "0.5Gi"}, "max": {"cpu": "50m"}},
        {"type": "Pod", "min": {"cpu": "4"}},
    ]
    assert fit(SIDECAR.resources, limits) == {
        kind: {"cpu": "50m", "memory": "0.5Gi"} for kind in ("requests", "limits")
    }


def trainer_env(pod):
    env = pod["spec"]["containers"][0]["env"]
    return {entry["name"].removeprefix("HYPERPOD_GRACEFUL_"): entry.get("value") for entry in env}


def test_checkpoint_reaches_the_trainer_with_a_grace_period_to_match():
    pod = inject(bare_pod(), Settings(enabled=True, checkpoint=True), SIDECAR, run_id="uid").pod
    wanted = {"CHECKPOINT": "auto", "GANG": "true", "DRAIN_TIMEOUT": "300", "RUN_ID": "uid"}
    assert wanted.items() <= trainer_env(pod).items()
    assert pod["spec"]["terminationGracePeriodSeconds"] == 305


@pytest.mark.parametrize(
    ("given", "written"), [("$(HOME)", "$$(HOME)"), ("a$$", "a$$$$"), ("$é", "$$é"), ("${RUN}", "${RUN}")]
)
def test_the_users_run_id_wins_and_is_escaped_for_the_kubelet(given, written):
    pod = inject(bare_pod(), Settings(enabled=True, run_id=given), SIDECAR, run_id="uid").pod
    assert trainer_env(pod)["RUN_ID"] == written


@pytest.mark.parametrize(("log_text", "policy"), [(True, "FallbackToLogsOnError"), (False, "File")])
def test_log_text_reaches_the_pods_status_only_where_it_is_allowed(log_text, policy):
    pod = inject(bare_pod(terminationMessagePolicy="File"), ON, SIDECAR, log_text=log_text).pod
    assert pod["spec"]["containers"][0]["terminationMessagePolicy"] == policy


GPU, STORAGE, PAGES = "nvidia.com/gpu", "ephemeral-storage", "hugepages-2Mi"


@pytest.mark.parametrize(
    ("rules", "name", "expected"),
    [
        ({"max": "8"}, GPU, ("0", "0")),
        ({"default": "4"}, "vpc.amazonaws.com/efa", ("0", "0")),
        ({"default": "1Gi"}, PAGES, ("0", "0")),
        ({"max": "100Gi"}, STORAGE, ("0", "0")),
        ({"defaultRequest": "10Gi"}, STORAGE, ("0", None)),
        ({"min": "1Ki", "max": "1Gi"}, STORAGE, ("64Mi", "64Mi")),
        ({"maxLimitRequestRatio": "2"}, STORAGE, ("64Mi", "64Mi")),
        ({"maxLimitRequestRatio": "1"}, GPU, ("1", "1")),
        ({"maxLimitRequestRatio": "1"}, PAGES, ("2Mi", "2Mi")),
        ({"maxLimitRequestRatio": "4"}, "cpu", ("200m", "200m")),
        ({"maxLimitRequestRatio": "20"}, "cpu", ("10m", "200m")),
        ({"default": "8Gi"}, "memory", ("16Mi", "64Mi")),
    ],
)
def test_a_limit_range_finds_nothing_to_add_or_to_refuse(rules, name, expected):
    ranges = [{"type": "Container", **{rule: {name: amount} for rule, amount in rules.items()}}]
    fitted = fit({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"cpu": "200m"}}, ranges)
    assert (fitted["requests"][name], fitted["limits"].get(name)) == expected
    assert fit(fitted, ranges) == fitted


@pytest.mark.parametrize(("most", "native"), [("1100m", True), ("1099m", False)])
def test_a_pod_with_no_room_for_a_sidecar_still_gets_the_patch(most, native):
    ranges = [{"type": "Pod", "max": {"cpu": most}}]
    result = repair(injected(bare_pod(resources={"limits": {"cpu": "1"}})), ranges)
    (ours,) = result.pod["spec"]["initContainers"]
    assert ("restartPolicy" in ours, not result.warnings) == (native, native)
    assert "hyperpod-graceful-deliver" in json.dumps(ours)
    assert repair(result.pod, ranges) == Injection(result.pod)


def test_a_repair_is_pure_and_adds_its_container_once_however_often_the_field_is_dropped():
    pod = injected(bare_pod())
    assert repair(pod, []) == Injection(pod)
    for _ in range(2):
        del pod["spec"]["initContainers"][-1]["restartPolicy"]
        before = copy.deepcopy(pod)
        repaired = repair(pod, []).pod
        assert pod == before
        pod = repaired
    delivery, sidecar = pod["spec"]["initContainers"]
    assert (sidecar["restartPolicy"], "lifecycle" in sidecar) == ("Always", False)
    assert pod["metadata"]["annotations"]["eks.amazonaws.com/skip-containers"].split(",") == [
        sidecar["name"],
        delivery["name"],
    ]


@pytest.mark.parametrize("name", PODS)
def test_it_adds_nothing_that_envsubst_would_fill_in(name):
    variable = r"\$[A-Za-z_]\w*|\$\{\w+\}"
    before, after = (
        set(re.findall(variable, json.dumps(each))) for each in (PODS[name], injected(PODS[name]))
    )
    assert after == before
