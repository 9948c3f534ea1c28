import os
import socket
import sys

import pytest

from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.rehearsal.agent_api import AgentApi
from hyperpod_graceful.rehearsal.agent_job import agent_state
from hyperpod_graceful.rehearsal.node import Node, terminate
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful.rehearsal.pods import node_environment
from hyperpod_graceful.rehearsal.start import started
from tools.waiting import until


@pytest.fixture
def node(tmp_path):
    nodes = []

    def start(script):
        nodes.append(Node(["sh", "-c", f"cd {tmp_path}; {script}"], dict(os.environ)))
        return nodes[-1]

    yield start
    for each in nodes:
        each.close()


def test_each_of_several_nodes_knows_its_place_and_has_gpus_of_its_own():
    plan = Plan(["torchrun"], {"CUDA_VISIBLE_DEVICES": "4,5,6,7,0", "NNODES": "16"}, [], 1.0, nodes=2)
    first, second = (node_environment(plan, rank, 1234) for rank in range(2))
    assert (first["CUDA_VISIBLE_DEVICES"], second["CUDA_VISIBLE_DEVICES"]) == ("4,5", "6,7")
    assert (second["NNODES"], second["PET_NNODES"], second["PET_NODE_RANK"]) == ("2", "2", "1")
    assert first["PET_MASTER_PORT"] == second["MASTER_PORT"] == "1234"


def test_one_node_is_not_told_of_a_process_group():
    assert node_environment(Plan(["python"], {}, [], 1.0), 0, 1234) == {"NNODES": "1"}


def test_a_kill_reaches_orphans_and_lets_no_later_command_run(node, tmp_path):
    pod = node("(setsid sleep 600 &); touch began; sleep 600; touch published")
    until(lambda: (tmp_path / "began").exists() and len(pod.processes()) == 3, "its processes", 30)
    processes = pod.processes()
    pod.kill()
    assert not any(process.alive() for process in processes)
    assert (pod.exit_code, (tmp_path / "published").exists()) == (137, False)


def test_a_pod_that_ignores_sigterm_is_killed_after_its_grace(node, tmp_path):
    pod = node("trap '' TERM; touch began; sleep 600")
    until((tmp_path / "began").exists, "its trap", 30)
    assert terminate([pod], 0.2) >= 0.2
    assert pod.exit_code == 137


def test_only_a_server_of_the_job_itself_is_asked_for_its_state(node, tmp_path):
    (tmp_path / "status").write_text('{"status": "ready"}')
    with socket.create_server(("127.0.0.1", 0)) as other:
        api = AgentApi(other.getsockname()[1])
        assert agent_state(node("sleep 600"), api) is None
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    pod = node(f"{sys.executable} -m http.server --bind 127.0.0.1 {api.port}")
    until(lambda: agent_state(pod, api) == "ready", "its answer", 30)


def test_several_agents_cannot_share_an_address():
    plan = Plan(["sh", "-c", "hyperpodrun train.py"], {}, [], 1.0, nodes=2)
    with pytest.raises(InputError, match="hyperpodrun must be the command itself"), started(plan, print):
        pass
