import base64
import json
import re

import pytest

from tests.support.jobs import LONG_GRACE, WORKER, agent, job, template
from tests.support.marks import long_except
from tests.support.shapes import SHAPES, in_shape
from tools import images, wheels
from tools.images import AGENT_ENTRYPOINT, SCRIPT_ENTRYPOINT, TINI_ENTRYPOINT

SAVING = agent(WORKER, "--save=1")
HOOK = {
    "preStop": {"exec": {"command": ["sh", "-c", "touch hook-began; until [ -e go ]; do sleep 0.1; done"]}}
}


def script(shape, words=SAVING):
    return in_shape(shape, words[1:])


def assert_saved(namespace, pod):
    pod.ends("interrupted", 143)
    assert "saved after 1 signal" in pod.log
    assert "went on" not in pod.log
    assert namespace.events("FailedPreStopHook") == []


def preempt(namespace, pod_template):
    pod = namespace.submit(job(pod_template)).pod().prints(": training")
    namespace.delete_job()
    assert_saved(namespace, pod)
    return pod


# The other shapes differ only inside the container, and tests/agent covers them.
IN_A_POD = ("module", "tee", "nested", "login", "venv", "publish", "sleep", "trap")


@pytest.mark.parametrize("name", long_except(IN_A_POD, "tee"))
def test_a_script(namespace, name):
    pod = preempt(namespace, template(script(SHAPES[name])))
    assert ("trap ran" in pod.log) == (name == "trap")


TEMPLATES = {
    "absolute-path": template(["/opt/conda/bin/hyperpodrun"], args=SAVING[1:]),
    "tini": template(["tini", "--", *script(SHAPES["sleep"])]),
    "host-network": template(SAVING, spec={"hostNetwork": True}),
    "bound-to-hostname": template(script('exec hyperpodrun --server-host="$HOSTNAME" ARGS')),
    "no-command-tini": template(image=TINI_ENTRYPOINT, args=SAVING[1:]),
}


@pytest.mark.parametrize("name", long_except(TEMPLATES, "host-network", "no-command-tini"))
def test_a_pod(namespace, name):
    preempt(namespace, TEMPLATES[name])


@pytest.mark.long
def test_a_trainer_that_is_not_the_first_container(namespace):
    pod = template(SAVING)
    idle = ["sh", "-c", "trap exit TERM; sleep 600 & wait"]
    pod["spec"]["containers"].insert(0, {"name": "exporter", "image": images.TRAINING, "command": idle})
    assert preempt(namespace, pod).body["spec"]["containers"][0]["command"] == idle


@pytest.mark.long
def test_stock_behind_tee_never_gets_the_signal(namespace):
    pod_template = template(script(SHAPES["tee"]), spec={"terminationGracePeriodSeconds": 3})
    pod = namespace.submit(job(pod_template, annotations={})).pod().prints(": training")
    namespace.delete_job()
    assert pod.terminated()["exitCode"] == 137
    assert "got SIGTERM" not in pod.log


@pytest.mark.long
def test_an_agent_installed_at_start_up(namespace):
    wheel = wheels.agent()
    data = {wheel.name: base64.b64encode(wheel.read_bytes()).decode()}
    namespace.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "wheel"}, "binaryData": data}
    )
    install = "python -m venv --without-pip --system-site-packages /v && . /v/bin/activate"
    install += " && python -m pip install -q --no-index --no-deps --ignore-installed /wheel/*.whl"
    pod = template(
        script(f"{install} && AGENT && echo went on"),
        spec={"volumes": [{"name": "wheel", "configMap": {"name": "wheel"}}]},
        volumeMounts=[{"name": "wheel", "mountPath": "/wheel"}],
    )
    assert "/v/lib/" in preempt(namespace, pod).log


def test_termination_during_that_install_is_idle(namespace):
    shape = "mkfifo wait.txt; echo installing; pip install --no-index -r wait.txt && AGENT"
    pod = namespace.submit(job(template(script(shape), spec=LONG_GRACE))).pod()
    pod.prints("installing")
    namespace.delete_job()
    pod.ends("idle", 0)


@pytest.mark.long
@pytest.mark.parametrize(
    "pod_template",
    [template(SAVING, lifecycle=HOOK), template(image=SCRIPT_ENTRYPOINT, args=SAVING[1:], lifecycle=HOOK)],
    ids=["command", "no-command"],
)
def test_the_users_prestop_hook_runs_first(namespace, pod_template):
    pod = namespace.submit(job(pod_template)).pod().prints(": training")
    namespace.delete_job()
    pod.notes("its preStop hook is first")
    pod.exec("sh", "-c", "until [ -e hook-began ]; do sleep 0.1; done")
    assert "got SIGTERM" not in pod.log
    namespace.touch("go")
    assert_saved(namespace, pod)


@pytest.mark.long
@pytest.mark.parametrize(
    "shape",
    [
        {"command": script(SHAPES["tee"])},
        pytest.param({"image": TINI_ENTRYPOINT, "args": SAVING[1:]}, marks=pytest.mark.long),
    ],
)
def test_after_a_liveness_kill_the_restarted_container_trains(namespace, shape):
    probe = {
        "exec": {"command": ["sh", "-c", "! rm /shared/sick"]},
        "periodSeconds": 1,
        "failureThreshold": 1,
    }
    probe["timeoutSeconds"] = 10
    pod = (
        namespace.submit(job(template(livenessProbe=probe, **shape), jobMaxRetryCount=1))
        .pod()
        .prints(": training")
    )
    namespace.touch("sick")
    pod.prints(": training", 2)
    assert pod.status()["restartCount"] == 1
    namespace.delete_job()
    assert pod.terminated()["exitCode"] == 143
    assert pod.log.count("saved after 1 signal") == pod.log.count("outcome=interrupted") == 2


SOURCES = {
    "image": ({}, images.IMAGE_PYTHONPATH),
    "literal": ({"env": [{"name": "PYTHONPATH", "value": "/literal:$(WORD)"}]}, "/literal:it's"),
    "valueFrom": (
        {
            "env": [
                {"name": "PYTHONPATH", "valueFrom": {"configMapKeyRef": {"name": "env", "key": "PYTHONPATH"}}}
            ]
        },
        "/mine:/b",
    ),
    "envFrom": ({"envFrom": [{"configMapRef": {"name": "env"}}]}, "/mine:/b"),
}


@pytest.mark.parametrize("with_command", [True, False], ids=["command", "no-command"])
@pytest.mark.parametrize("source", long_except(SOURCES, "envFrom"))
def test_pythonpath_and_arguments_arrive_as_they_would_without_us(namespace, source, with_command):
    given, expected = SOURCES[source]
    data = {
        "PYTHONPATH": "/mine:/b",
        "sitecustomize.py": "import os, sys; os.write(1, f'{sys.orig_argv[1]} has mine\\n'.encode())",
    }
    namespace.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "env"}, "data": data})
    words = agent(
        WORKER, "--save=0", "--show", "two words", 'a "b"', "$(WORD)", "$$(WORD)", "$(UNSET)", "a$$b"
    )
    pod = template(
        words[:5] if with_command else None,
        args=words[5:] if with_command else words[1:],
        image=AGENT_ENTRYPOINT,
        env=[{"name": "WORD", "value": "it's"}, {"name": "odd.name", "value": "kept"}, *given.get("env", [])],
        envFrom=given.get("envFrom", []),
        spec={"volumes": [{"name": "mine", "configMap": {"name": "env"}}]},
        volumeMounts=[{"name": "mine", "mountPath": "/mine"}],
    )
    log = preempt(namespace, pod).log
    seen = json.loads(re.search(r"sees (.*)", log)[1])
    assert seen["arguments"] == ["two words", 'a "b"', "it's", "$(WORD)", "$(UNSET)", "a$b"]
    assert (seen["environ"]["PYTHONPATH"], seen["environ"]["odd.name"]) == (expected, "kept")
    assert log.count("hyperpodrun has mine\n") == expected.startswith("/mine")
