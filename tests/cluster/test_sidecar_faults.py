"""Whatever happens to the sidecar, training starts, runs and drains."""

import pytest

from hyperpod_graceful.model.names import SIDECAR
from tests.support.jobs import LONG_GRACE, WORKER, agent, job, template
from tools import images
from tools.sandbox import cluster

SAVING = ["bash", "-c", '"$@" | cat', "-", *agent(WORKER, "--save=1")]


def assert_drains(namespace, pod):
    namespace.delete_job()
    pod.ends("interrupted", 143)
    assert "saved after 1 signal" in pod.log
    assert pod.status()["restartCount"] == 0


def test_a_killed_sidecar_comes_back_and_finds_the_agent_again(namespace):
    pod = (
        namespace.submit(job(template(SAVING, spec=LONG_GRACE))).pod().prints(": training").notes("train x1")
    )
    cluster.signal_container(pod.status(SIDECAR), "SIGKILL")
    namespace.wait(lambda: pod.timeline.count("train x1") == 2, "the new sidecar to follow the agent")
    # Killed again, it is in back-off while the pod goes.
    cluster.signal_container(pod.status(SIDECAR), "SIGKILL")
    assert_drains(namespace, pod)


@pytest.mark.long
def test_a_sidecar_whose_port_is_taken_says_so(namespace):
    listen = "import socket, signal, sys; signal.signal(15, lambda *_: sys.exit())\n"
    listen += "server = socket.create_server(('', 17070)); open('/tmp/up', 'w'); signal.pause()"
    squatter = {"name": "squatter", "image": images.TRAINING, "restartPolicy": "Always"}
    squatter["command"] = ["python", "-c", listen]
    squatter["lifecycle"] = {
        "postStart": {"exec": {"command": ["sh", "-c", "until [ -e /tmp/up ]; do :; done"]}}
    }
    pod = namespace.submit(job(template(SAVING, spec={"initContainers": [squatter], **LONG_GRACE}))).pod()
    pod.prints(": training").notes("cannot listen on port 17070")
    assert_drains(namespace, pod)


@pytest.mark.long
def test_a_hanging_sidecar_holds_up_neither_training_nor_the_drain(namespace):
    gated = ["bash", "-c", 'until [ -e go ]; do sleep 0.1; done; "$@" | cat', *SAVING[3:]]
    pod = namespace.submit(job(template(gated, spec=LONG_GRACE))).pod().notes("started")
    cluster.signal_container(pod.status(SIDECAR), "SIGSTOP")
    namespace.wait(lambda: "running" in pod.status().get("state", {}), "the trainer")
    namespace.touch("go")
    pod.prints(": training")
    namespace.delete_job()
    pod.prints("outcome=interrupted")
    cluster.signal_container(pod.status(SIDECAR), "SIGCONT")
    pod.ends("interrupted", 143)
    assert "saved after 1 signal" in pod.log


def test_the_sidecar_alone_is_enough_to_start_a_drain(namespace):
    hook = {"preStop": {"httpGet": {"port": 8080, "path": "/status"}}}
    pod = template(image=images.SCRIPT_ENTRYPOINT, args=SAVING[5:], lifecycle=hook)
    pod = namespace.submit(job(pod)).pod().prints(": training")
    assert_drains(namespace, pod)
    assert "pod deletion: sent SIGTERM" in pod.log
