"""A pod spec that a release injected works with today's image."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.support.closing import LINE, closing
from tests.support.released import assert_keeps
from tools.toolchain import ROOT
from tools.waiting import until

PATCH = ROOT / "sidecar/hyperpod_graceful_patch"


@pytest.fixture
def trainer(release):
    return release.data("pod-running.json")["spec"]["containers"][0]


@pytest.fixture
def sidecar(release):
    return release.data("pod-running.json")["spec"]["initContainers"][0]


@pytest.fixture
def volume():
    """The pod's shared volume, with today's patch delivered. A socket needs its path to be short."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(PATCH, f"{folder}/patch")
        os.mkdir(f"{folder}/state")
        yield Path(folder)


def moved(word, volume):
    return re.sub("^/hyperpod-graceful(?=/|$)", str(volume), word)


def environ_of(container, volume, **changes):
    given = {entry["name"]: moved(entry["value"], volume) for entry in container["env"] if "value" in entry}
    return {**os.environ, **given, **{f"HYPERPOD_GRACEFUL_{key}": str(v) for key, v in changes.items()}}


def test_every_file_that_the_release_names_in_a_pod_is_still_delivered(release, sidecar):
    texts = release.text("inject/hooks.injected.yaml") + release.text("pod-running.json")
    named = set(re.findall(r"/hyperpod-graceful/patch/([\w./]+)", texts))
    assert named == {"launch.sh", "prestop.sh", "boot"}
    assert all((PATCH / name).exists() for name in named)
    assert (ROOT / "sidecar/image" / sidecar["lifecycle"]["postStart"]["exec"]["command"][0]).exists()


def test_the_releases_command_starts_todays_launcher_which_ends_in_the_releases_formats(
    release, trainer, volume
):
    launcher = [moved(word, volume) for word in trainer["command"][: trainer["command"].index("hyperpodrun")]]
    environ = environ_of(trainer, volume, RECORD=volume / "record")
    command = [*launcher, "sh", "-c", "echo installing; exec sleep 600"]
    with subprocess.Popen(command, env=environ, text=True, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "installing\n"
        process.terminate()
        log = process.stdout.read()
    assert LINE.fullmatch(release.text("closing-line.txt").strip())  # so the pattern is still the release's
    assert (closing(log)[:2], process.returncode) == (("idle", 0), 0)
    record = json.loads((volume / "record").read_text())
    assert_keeps(record, {"v": 1, "outcome": "idle", "exit": 0, "seconds": 0.0, "cause": "SIGTERM"})


def test_todays_sidecar_runs_from_the_releases_spec_and_keeps_its_routes(release, sidecar, volume):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environ = environ_of(
        sidecar, volume, HOST="127.0.0.1", PORT=port, AGENT_PORT=port, STATE=volume / "state"
    )

    def call(route, body=None):
        headers = {"Authorization": f"Bearer {environ['HYPERPOD_GRACEFUL_TOKEN']}"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", body, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.load(response)
        except OSError:
            return {}

    state, notice = release.data("state.json"), {"age": 0, **release.data("notice.json")}
    report = release.data("report.json") if (release.files / "report.json").exists() else None
    command = [sys.executable, "-m", "hyperpod_graceful", *sidecar["args"]]
    with subprocess.Popen(command, env=environ) as process, socket.socket(socket.AF_UNIX) as agent:
        try:
            until(lambda: agent.connect_ex(str(volume / "state/sidecar.sock")) == 0, "its socket")
            agent.settimeout(30)
            told = {**state, "type": "agentState", "text": "", "at": 0, "report": report}
            agent.sendall(json.dumps(told).encode() + b"\n")
            until(lambda: call("/v1/state").get("state"), "the agent's state")
            assert_keeps(call("/v1/state"), state)
            assert_keeps(call("/v1/notice", json.dumps(notice).encode()), release.data("notice-answer.json"))
            assert_keeps(json.loads(agent.recv(65536)), notice)
            if report:
                assert_keeps(call("/v1/report"), report)
                request = release.data("save-now.json")
                assert call("/v1/checkpoint", json.dumps(request).encode())["delivered"]
                assert_keeps(json.loads(agent.recv(65536)), request)
            subprocess.run(
                [moved(word, volume) for word in sidecar["lifecycle"]["preStop"]["exec"]["command"]]
            )
            assert json.loads(agent.recv(65536))["type"] == "terminate"
        finally:
            process.kill()
