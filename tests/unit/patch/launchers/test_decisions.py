import shlex

import pytest

from hyperpod_graceful_patch.core.attempt import Start
from hyperpod_graceful_patch.launchers import programs
from hyperpod_graceful_patch.launchers.plain import place
from hyperpod_graceful_patch.launchers.torchrun.follower import joins_again

LOST = "RendezvousConnectionError: It has failed; DistNetworkError: Failed to recv, got 0 bytes."
TIMEOUT = "DistStoreError: Timed out after 901 seconds waiting for clients."


@pytest.mark.parametrize(
    ("error", "has_stayed", "follows_failure", "expected"),
    [
        (LOST, False, False, True),
        (LOST, True, True, False),
        (TIMEOUT, False, False, False),
        (TIMEOUT, True, False, True),
        ("RendezvousTimeoutError: ", True, False, True),
        ("RendezvousClosedError: ", True, False, False),
        ("DistNetworkError: The server socket has failed to listen. EADDRINUSE", True, False, False),
    ],
)
def test_when_torchrun_joins_the_rendezvous_again(error, has_stayed, follows_failure, expected):
    assert joins_again(error, has_stayed, follows_failure) == expected


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("given", "nodes", "node_rank"),
    [
        ("WORLD_SIZE=3 RANK=2", 3, 2),
        ("WORLD_SIZE=16 RANK=1 PET_NNODES=2 PET_NODE_RANK=1", 2, 1),
        ("WORLD_SIZE=16 NNODES=2 NODE_RANK=1 LOCAL_RANK=0", 2, 1),
        ("WORLD_SIZE=8 RANK=5 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", 2, 1),
        ("WORLD_SIZE=6 RANK=5 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_SIZE=2 CROSS_RANK=1", 2, 1),
        ("WORLD_SIZE=2 RANK=1 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_SIZE=1 CROSS_RANK=0", 1, 0),
        ("WORLD_SIZE=2 RANK=1 LOCAL_RANK=1", 1, 0),
        ("WORLD_SIZE=2 RANK=7", 1, 0),
        ("WORLD_SIZE=many RANK=-1", 1, 0),
    ],
)
def test_a_ranks_variables_give_its_nodes_place(given, nodes, node_rank):
    start = place.of_rank(variables(f"MASTER_ADDR=first {given}"), None)
    assert (start.nodes, start.node_rank) == (nodes, node_rank)


def test_two_jobs_on_one_machine_get_different_link_ports_unless_one_is_given():
    jobs = [variables(f"MASTER_ADDR=a WORLD_SIZE=2 RANK=1 MASTER_PORT={port}") for port in (29500, 29501)]
    assert len({place.of_rank(job, None).port for job in jobs} - {29500, 29501}) == 2
    assert place.of_rank(jobs[0], 17071) == Start(0, 2, 1, "a", 17071)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_SIZE=8", "MPI"),
        ("OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=8", None),
        ("RAY_RAYLET_PID=7", "Ray"),
        ("WORLD_SIZE=16", None),
    ],
)
def test_ranks_whose_peers_are_out_of_reach(given, expected):
    assert place.remote_launcher(variables(given)) == expected


@pytest.mark.parametrize(
    ("command", "is_agents"),
    [
        ("hyperpodrun train.py", True),
        ("bash -c 'torchrun prepare.py && python -m hyperpod_elastic_agent.run train.py'", True),
        ("/opt/conda/bin/torchrun train.py", False),
        ("bash run_hyperpodrun.sh", False),
    ],
)
def test_whether_a_command_names_the_agent(command, is_agents):
    assert programs.names_agent(shlex.split(command)) == is_agents


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/opt/amazon/openmpi/bin/mpirun -np 16 python train.py", "mpirun"),
        ("bash -c 'cd /app && A=1 ray job submit -- python train.py'", "ray"),
        ("deepspeed --hostfile=hosts train.py", "deepspeed"),
        ("deepspeed --num_gpus 8 -H hosts train.py", "deepspeed"),
        ("deepspeed --hostfile=hosts --no_ssh --node_rank=1 train.py", None),
        ("deepspeed --num_gpus=8 train.py", None),
        ("bash -c 'pip install ray && torchrun train.py --dataset x-ray --launcher mpirun '", None),
    ],
)
def test_commands_that_start_ranks_on_other_machines(command, expected):
    assert programs.remote_launcher(shlex.split(command)) == expected
